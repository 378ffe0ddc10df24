//! The second half of a history: requests, disks, cards and drivers that go wrong together, and then an operator who
//! does only what `status` says.

use std::io::ErrorKind;

use fastrand::Rng;
use migd::gpu::sim::machine::{DriverState, Gpu, Machine};
use migd::model::{Fault, FaultKind, GpuRef, JobResult, Remedy, Request};
use migd::store::State;

use super::goals::{GOALS, Goal};
use crate::world::*;

const STATE_FILES: [&str; 3] = ["intent.json", "history.json", "reboot-guard.json"];
/// Far more than the longest chain of remedies, so that only a loop reaches it.
const MOST_REMEDIES: usize = 12;

/// Something that goes wrong in mid-job, with its name.
type Trouble = (&'static str, fn(&World));

pub struct Troubles<'a> {
    pub world: &'a World,
    pub rng: &'a mut Rng,
    pub story: &'a mut Vec<String>,
    pub last_id: u64,
    /// The files that have been damaged. Both of two hold the last id, so it may be lost only with both.
    pub damaged: Vec<&'static str>,
}

impl Troubles<'_> {
    /// Makes one thing happen, and returns its name.
    pub fn draw(&mut self) -> &'static str {
        self.world.trace.clear();
        let name = match self.rng.u8(..16) {
            0..6 => self.troubled_apply(),
            6 | 7 => self.forget(),
            8 => self.reset_failed(),
            9 => self.tell("cancel", self.world.engine().cancel(None, "test")),
            10 => self.damage(),
            11 => {
                self.world.disk.break_folder(self.rng.choice(["/var", "/etc"]).unwrap(), ErrorKind::StorageFull);
                "full disk"
            }
            12 => {
                let gpu = self.any_gpu();
                self.world.machine(|machine| machine.gpus[gpu].lost = true);
                "lost card"
            }
            13 | 14 => self.change_cards(),
            _ => {
                self.world.reboot();
                "boot"
            }
        };
        self.story.push(format!("{name}: {:?}", self.world.hardware()));
        self.let_time_pass();
        name
    }

    /// Follows the printed remedies to a healthy state, which must be true and outlast a reboot.
    pub fn follow_remedies(&mut self, mut count: impl FnMut(&'static str)) {
        self.world.end_processes();
        for _ in 0..MOST_REMEDIES {
            let status = self.world.status();
            let Some(remedy) = status.remedy else {
                assert!(status.state.is_healthy(), "{} has no remedy", status.state);
                self.assert_healthy_is_true();
                self.world.assert_clients_run();
                self.world.reboot();
                // The boot may be the first to write to a disk that has filled up.
                if matches!(self.world.status().remedy, Some(Remedy::MendDisk { .. })) {
                    continue;
                }
                assert_eq!(self.world.state(), status.state, "the remedy did not outlast a reboot");
                return self.assert_healthy_is_true();
            };
            self.story.push(format!("{} {:?}: {remedy}", status.state, status.problems));
            count(self.follow(&remedy));
            self.let_time_pass();
        }
        panic!("the remedies go round in a circle");
    }

    fn follow(&mut self, remedy: &Remedy) -> &'static str {
        let engine = self.world.engine();
        let (name, outcome) = match remedy {
            Remedy::Reapply => ("remedy: reapply", self.world.submit(&reapply()).map(drop)),
            Remedy::Forget { gpus } => ("remedy: forget", engine.forget(gpus, "test")),
            Remedy::ResetFailed => ("remedy: reset-failed", engine.reset_failed("test")),
            Remedy::Cancel => ("remedy: cancel", engine.cancel(None, "test")),
            Remedy::Reboot => {
                self.world.reboot();
                ("remedy: reboot", Ok(()))
            }
            Remedy::MendDisk { .. } => {
                self.world.disk.mend();
                ("remedy: free the disk", Ok(()))
            }
            Remedy::MendDriver => {
                self.world.machine(|machine| machine.host.driver = DriverState::Loaded);
                ("remedy: load the driver", Ok(()))
            }
            other => panic!("no trouble calls for {other:?}"),
        };
        // A command that meets a full disk says so itself. Nothing else may refuse a remedy.
        if let Err(fault) = outcome {
            assert!(matches!(fault.details.remedy, Some(Remedy::MendDisk { .. })), "{name} was refused: {fault}");
            self.world.disk.mend();
        }
        name
    }

    /// What happens by itself: a reboot that was asked for comes, and the daemon makes its next check.
    fn let_time_pass(&mut self) {
        if self.world.host.state().reboot_asked {
            self.world.reboot();
        }
        self.world.check();
        if self.world.host.state().reboot_asked {
            self.world.reboot();
        }
        assert!(!self.world.host.state().reboot_asked, "7: the boot after a reboot rebooted");
        assert!(self.world.machine(|machine| machine.sessions.is_empty()), "8: a session is left open");
        self.world.trace.clear();
        self.world.check();
        assert_eq!((self.world.actions(), self.world.trace.count("read")), (vec![], 0), "8: the daemon is not quiet");
    }

    fn troubled_apply(&mut self) -> &'static str {
        self.world.end_processes();
        let goal = self.rng.choice(GOALS).unwrap();
        let gpus: Vec<u32> = if self.rng.bool() { vec![self.any_gpu() as u32] } else { Vec::new() };
        let request = Request { skip_reset: self.rng.u8(..8) == 0, ..on(&gpus, goal.layout) };
        let (name, trouble) = self.mid_job_trouble();
        let (effect, skip) = (self.rng.choice(["gpu", "gpu", "stop", "read"]).unwrap(), self.rng.usize(..4));
        self.story.push(format!("apply {} to {gpus:?}, with {name} ahead of {effect} {skip}", goal.layout));
        let outside = self.world.clone();
        self.world.trace.before(effect, skip, move || trouble(&outside));
        if name == "damage and kill" {
            self.damaged.push("intent.json");
            self.world.trace.kill_before(effect, skip);
        }

        let before = self.world.machine(|machine| machine.gpus.clone());
        let Some(outcome) = self.world.trace.unless_killed(|| self.world.submit(&request)) else {
            self.world.restart();
            return name;
        };
        assert!(!request.skip_reset || self.world.trace.count("gpu reset") == 0, "a reset in spite of skip-reset");
        let Ok(report) = outcome else { return "refused" };
        self.story.push(format!("  job {}: {} {:?}", report.id, report.result, report.fault().map(|it| it.message)));
        let may_repeat = ["intent.json", "history.json"].iter().all(|file| self.damaged.contains(file));
        assert!(report.id > std::mem::replace(&mut self.last_id, report.id) || may_repeat, "an id was used twice");

        let after = self.world.machine(|machine| machine.gpus.clone());
        let selected = |index: &usize| gpus.is_empty() || gpus.contains(&(*index as u32));
        // A reload ahead of a read, with nothing changed yet, is one between jobs.
        let is_comparable = self.world.trace.count("gpu") > 0 && (effect == "gpu" || !name.contains("driver"));
        for index in (0..after.len()).filter(selected) {
            match report.result {
                JobResult::Applied | JobResult::Unchanged => assert!(goal.is_on(&after[index]), "1"),
                JobResult::RolledBack if is_comparable => {
                    assert_eq!(contents(&after[index]), contents(&before[index]), "5")
                }
                _ => {}
            }
        }
        name
    }

    fn mid_job_trouble(&mut self) -> Trouble {
        let troubles: [Trouble; 6] = [
            ("driver reload in mid-job", |world| world.machine(Machine::reload_driver)),
            ("driver gone in mid-job", |world| {
                world.machine(|machine| {
                    machine.reload_driver();
                    machine.host.driver = DriverState::Absent;
                });
            }),
            ("card lost in mid-job", |world| world.machine(|machine| machine.gpus[0].lost = true)),
            ("disk full in mid-job", |world| world.disk.break_folder("/var", ErrorKind::StorageFull)),
            ("cancel in mid-job", |world| _ = world.engine().cancel(Some(world.engine().job_stamp().0), "test")),
            ("damage and kill", |world| world.disk.put("/var/lib/migd/intent.json", "{\"version\":2,\"runn")),
        ];
        self.rng.choice(troubles).unwrap()
    }

    fn forget(&mut self) -> &'static str {
        let gpus = if self.rng.bool() { vec![GpuRef::Index(self.any_gpu() as u32)] } else { Vec::new() };
        let outcome = self.world.engine().forget(&gpus, "test");
        if outcome.is_ok() && gpus.is_empty() {
            self.world.reboot();
            assert_eq!(self.world.saved(), None, "a forgotten layout came back");
        }
        self.tell("forget", outcome)
    }

    /// Whoever resets a host with clients down has given them up, and starts them by hand.
    fn reset_failed(&mut self) -> &'static str {
        let failure = self.world.store().load::<State>().value.failure;
        let outcome = self.world.engine().reset_failed("test");
        failure.into_iter().flat_map(|failure| failure.units.clients).for_each(|unit| self.world.install(&unit, true));
        self.tell("reset-failed", outcome)
    }

    fn tell(&mut self, name: &'static str, outcome: Result<(), Fault>) -> &'static str {
        use FaultKind::{NoDriver, NoJob, Storage};
        assert!(outcome.as_ref().err().is_none_or(|it| matches!(it.kind, NoDriver | NoJob | Storage)), "{outcome:?}");
        name
    }

    fn damage(&mut self) -> &'static str {
        let text = self.rng.choice(["", "\0\0\0", "{\"version\":1", "[]", "version = 1"]).unwrap();
        match self.rng.choice(STATE_FILES).filter(|_| self.rng.u8(..4) > 0) {
            Some(file) => {
                self.damaged.push(file);
                self.world.disk.put(&format!("/var/lib/migd/{file}"), text);
            }
            None => self.world.disk.put("/etc/migd/selected.toml", text),
        }
        "damaged file"
    }

    fn change_cards(&mut self) -> &'static str {
        let gpu = self.any_gpu();
        self.world.power_off(Loss::Nothing);
        let name = match self.rng.u8(..4) {
            0 if self.world.hardware().len() > 1 => {
                self.world.machine(|machine| machine.remove_gpu(gpu)).unwrap();
                "removed card"
            }
            1 => {
                self.world.move_card(gpu);
                "moved card"
            }
            _ => {
                self.world.swap_card(gpu, self.rng.choice(["A30", "A100", "H100", "RTX-PRO-6000"]).unwrap());
                "swapped card"
            }
        };
        self.world.boot();
        name
    }

    fn any_gpu(&mut self) -> usize {
        self.rng.usize(..self.world.hardware().len())
    }

    /// Every GPU that the saved choice manages holds its layout, as the simulator has it.
    fn assert_healthy_is_true(&self) {
        let entries = self.world.saved().unwrap_or_default().entries;
        let saved = |gpu: &Gpu| {
            let own = GpuRef::Address(gpu.address.parse().unwrap());
            let entry =
                entries.iter().rfind(|it| it.selector.devices.as_ref().is_none_or(|named| named.contains(&own)));
            entry.filter(|entry| entry.want.is_some()).map(|entry| Goal::named(&entry.layout))
        };
        for gpu in self.world.machine(|machine| machine.gpus.clone()) {
            assert!(
                saved(&gpu).is_none_or(|goal| !gpu.lost && goal.is_on(&gpu)),
                "1: GPU {} is not as saved",
                gpu.slot
            );
        }
    }
}
