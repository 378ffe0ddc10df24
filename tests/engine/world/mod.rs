//! A whole host in memory, around the real engine and store.

mod disk;
mod driver;
mod host;
mod leases;
mod scheduler;
mod services;
mod trace;

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub use disk::{Loss, MemoryDisk};
use driver::Traced;
use host::FakeHost;
pub use host::{SLURMD, Serving, locate};
pub use leases::*;
use migd::config::{Document, EmptyFiles, LoadedSettings};
use migd::engine::{ConfigFolder, Engine, Parts, Sources};
use migd::gpu::sim::SimDriver;
use migd::gpu::sim::machine::{Call, Effect, Gpu, Machine, Passthrough, Trap, UserKind, code};
use migd::model::{
    Change, Fault, HostState, JobReport, JobResult, KnownLayout, LayoutList, LayoutRequest, OnFailure, Process,
    Request, Settings, SmallChange, Status,
};
use migd::store::{Choice, Marker, Paths, StateGuard, Store};
pub use scheduler::{FakeScheduler, Manner};
pub use services::*;
pub use trace::Trace;

pub const KUBELET: &str = "kubelet.service";
pub const DCGM: &str = "nvidia-dcgm.service";
pub const CDI_REFRESH: &str = "nvidia-cdi-refresh.service";

pub const DRIVER_ERROR: Effect = Effect::Code(code::UNKNOWN);
pub const NOTHING: [&str; 0] = [];

#[derive(Clone, Default)]
struct Files(Arc<Mutex<(Settings, LayoutList)>>, Arc<OnceLock<ConfigFolder>>, Arc<AtomicUsize>);

impl Sources for Files {
    fn loaded_settings(&self) -> LoadedSettings {
        let in_memory = || LoadedSettings { settings: self.0.lock().unwrap().0.clone(), ..LoadedSettings::default() };
        self.1.get().map_or_else(in_memory, Sources::loaded_settings)
    }

    fn layouts(&self) -> Arc<LayoutList> {
        self.2.fetch_add(1, Ordering::Relaxed);
        self.1.get().map_or_else(|| self.0.lock().unwrap().1.clone().into(), Sources::layouts)
    }
}

/// Clones share one host, so that a trigger can take one along.
#[derive(Clone)]
pub struct World {
    pub trace: Arc<Trace>,
    pub disk: Arc<MemoryDisk>,
    pub host: Arc<FakeHost>,
    pub scheduler: FakeScheduler,
    files: Files,
    engine: Arc<Mutex<Option<Arc<Engine>>>>,
}

/// A request for some GPUs only.
pub fn on(gpus: &[u32], layout: &str) -> Request {
    Request { gpus: gpus.iter().copied().map(migd::model::GpuRef::Index).collect(), ..Request::new(layout) }
}

pub fn reapply() -> Request {
    Request::small(SmallChange::Reapply)
}

pub fn undo() -> Request {
    Request::small(SmallChange::Undo)
}

pub fn add(gpus: &[u32], profile: &str) -> Request {
    Request { change: Change::Small(SmallChange::Add(profile.parse().unwrap(), None)), ..on(gpus, "") }
}

pub fn remove(gpus: &[u32], device: &str) -> Request {
    Request { change: Change::Small(SmallChange::Remove(device.parse().unwrap())), ..on(gpus, "") }
}

/// A layout file whose one layout is `site`.
pub fn document(entries: &str) -> String {
    format!("version: v1\nmig-configs:\n  site: [{entries}]\n")
}

pub fn from_file(entries: &str) -> Request {
    LayoutRequest { document: Some(document(entries)), ..LayoutRequest::new("site") }.into()
}

/// `off`, `on`, or the instances as `3g.40gb@4`, with `=21` for 2c + 1c and `=` for a bare one.
pub fn contents(gpu: &Gpu) -> String {
    let instances = gpu.instances.iter().map(|it| {
        let mut widths: Vec<String> = it.compute.iter().map(|compute| compute.slices.to_string()).collect();
        widths.sort_by(|a, b| b.cmp(a));
        let split = if widths == [&it.profile[..1]] { String::new() } else { format!("={}", widths.concat()) };
        format!("{}@{}{split}", it.profile, it.start)
    });
    match (gpu.enabled, gpu.instances.is_empty()) {
        (false, _) => "off".to_owned(),
        (true, true) => "on".to_owned(),
        (true, false) => instances.collect::<Vec<_>>().join(" "),
    }
}

impl World {
    /// A booted host with MIG off. kubelet and slurmd run; DCGM and the CDI refresh unit are only installed.
    pub fn new(spec: &str) -> Self {
        let trace = Arc::new(Trace::default());
        let (disk, sim) = (Arc::new(MemoryDisk::new(trace.clone())), SimDriver::in_memory(spec).unwrap());
        let host = FakeHost { trace: trace.clone(), sim, disk: disk.clone(), state: Mutex::default() };
        let (files, engine) = Default::default();
        let world =
            Self { scheduler: FakeScheduler::new(trace.clone()), trace, disk, host: Arc::new(host), files, engine };
        world.configure(|settings| settings.boot.driver_timeout = Duration::ZERO);
        world.host.state().installed.extend([KUBELET, SLURMD, DCGM, CDI_REFRESH].map(String::from));
        world.host.state().enabled.extend([KUBELET, SLURMD].map(String::from));
        world.boot();
        world.trace.clear();
        world
    }

    /// The same with a layout applied and saved.
    pub fn with(spec: &str, layout: &str) -> Self {
        let world = Self::new(spec);
        world.apply(layout);
        world.trace.clear();
        world
    }

    pub fn store(&self) -> Store {
        Store::new(self.disk.clone(), Paths::under(Path::new("/")))
    }

    /// Another process on the same host, as `migctl --direct` is.
    pub fn second_engine(&self) -> Engine {
        let driver = Arc::new(Traced(self.host.sim.clone(), self.trace.clone()));
        let parts = Parts {
            driver: Box::new(move |_| driver.clone()),
            host: self.host.clone(),
            schedulers: vec![Box::new(self.scheduler.clone())],
            store: self.store(),
            sources: Box::new(self.files.clone()),
        };
        Engine::new(parts, Box::new(drop))
    }

    pub fn engine(&self) -> Arc<Engine> {
        let daemon = || {
            let engine = self.second_engine();
            engine.lease_keeper().reside();
            Arc::new(engine)
        };
        self.engine.lock().unwrap().get_or_insert_with(daemon).clone()
    }

    /// Starts a new daemon.
    pub fn restart(&self) -> Option<JobReport> {
        self.engine.lock().unwrap().take();
        self.engine().start().unwrap()
    }

    /// What the daemon does at each check, short of a repair. It reads the GPUs only if a job lost the driver.
    pub fn check(&self) {
        let engine = self.engine();
        if engine.has_unsaved_state() {
            let _ = engine.save_unsaved_state();
        }
        let _ = engine.recover();
        if engine.has_names() {
            let _ = engine.tend_names(&engine.read());
        }
        if engine.awaits_driver() && engine.read().is_ok() {
            engine.boot().unwrap();
        }
    }

    /// Puts another board, with MIG off, into a card's slot.
    pub fn swap_card(&self, gpu: usize, board: &str) {
        self.machine(|machine| {
            machine.add_gpus(board).unwrap();
            let newest = machine.gpus.iter().enumerate().max_by_key(|(_, gpu)| gpu.slot).unwrap().0;
            let card = machine.gpus.remove(newest);
            machine.gpus[gpu] = Gpu { address: machine.gpus[gpu].address.clone(), ..card };
        });
    }

    pub fn set_lost(&self, gpu: usize, is_lost: bool) {
        self.machine(|machine| machine.gpus[gpu].lost = is_lost);
    }

    /// Moves a card to a slot after all the others.
    pub fn move_card(&self, gpu: usize) {
        self.machine(|machine| {
            let moves =
                machine.gpus.iter().filter_map(|gpu| gpu.address.strip_prefix("0000:f")?.chars().next()?.to_digit(10));
            let address = format!("0000:f{}:00.0", moves.max().map_or(0, |last| last + 1));
            let card = machine.gpus.remove(gpu);
            machine.gpus.push(Gpu { address, ..card });
        });
    }

    pub fn power_off(&self, loss: Loss) {
        self.disk.power_cut(loss);
        self.machine(Machine::reboot);
        let mut host = self.host.state();
        host.boots += 1;
        host.grants.clear();
        self.trace.enforce(&Default::default());
        host.reboot_asked = false;
        host.running.clear();
        host.held.clear();
        host.serving.clear();
        host.bindings = self.store().bindings(&format!("boot-{}", host.boots));
    }

    /// Starts the daemon, and the enabled units once the gate has opened.
    pub fn boot(&self) -> Option<JobReport> {
        let report = self.restart();
        self.open_gate();
        report
    }

    pub fn open_gate(&self) {
        let holds = self.files.loaded_settings().settings.boot.on_failure == OnFailure::HoldClients;
        let released = self.store().is_marked(Marker::Released);
        let enabled = self.host.state().enabled.clone();
        if holds && !released {
            self.host.state().held = enabled.into_iter().collect();
        } else if !self.host.state().reboot_asked {
            let is_paused = self.store().is_marked(Marker::Maintenance);
            let due = enabled.iter().filter(|unit| !is_paused || ![KUBELET, SLURMD].contains(&unit.as_str()));
            due.for_each(|unit| self.host.run(unit));
        }
    }

    pub fn reboot(&self) -> Option<JobReport> {
        self.power_off(Loss::Everything);
        self.boot()
    }

    pub fn configure(&self, edit: impl FnOnce(&mut Settings)) {
        edit(&mut self.files.0.lock().unwrap().0);
    }

    /// From now on, takes the settings and layouts from the real files of `etc/migd` under `root`.
    pub fn read_files_under(&self, root: &Path) {
        let folder = ConfigFolder::new(root, &Paths::under(root), Settings::default(), EmptyFiles::Broken);
        assert!(self.files.1.set(folder.storing_last_good()).is_ok());
    }

    /// Puts the layout `site` into `layouts.d`.
    pub fn define(&self, entries: &str) {
        let layout = Document::parse("site.yaml", &document(entries)).unwrap().only().unwrap();
        self.files.0.lock().unwrap().1.layouts = vec![KnownLayout { layout, file: Some("site.yaml".into()) }.into()];
    }

    pub fn install(&self, unit: &str, running: bool) {
        let mut host = self.host.state();
        host.installed.insert(unit.to_owned());
        host.running.extend(running.then(|| unit.to_owned()));
    }

    pub fn machine<T>(&self, edit: impl FnOnce(&mut Machine) -> T) -> T {
        self.host.sim.steer(edit).unwrap()
    }

    /// How often `layouts.d` has been read.
    pub fn layout_reads(&self) -> usize {
        self.files.2.load(Ordering::Relaxed)
    }

    pub fn plant(&self, trap: Trap) {
        self.machine(|machine| machine.faults.push(trap));
    }

    pub fn plant_for_ever(&self, call: Call, effect: Effect) {
        self.plant(Trap { times: None, ..Trap::new(call, effect) });
    }

    pub fn clear_faults(&self) {
        self.machine(|machine| machine.faults.clear());
    }

    pub fn pass_through(&self, passthrough: Passthrough) {
        self.machine(|machine| machine.gpus.iter_mut().for_each(|gpu| gpu.passthrough = Some(passthrough)));
    }

    /// Starts a process on the GPU itself, or on the instance that starts `at` a slice.
    pub fn spawn(&self, gpu: usize, at: Option<u32>, kind: UserKind, command: &str, unit: &str) -> u32 {
        let mut host = self.host.state();
        let pid = 1000 + host.processes.len() as u32;
        host.processes
            .insert(pid, Process { command: Some(command.into()), unit: Some(unit.into()), ..Process::new(pid) });
        self.machine(|machine| machine.add_user(gpu, at, pid, kind).map(drop)).unwrap();
        pid
    }

    pub fn occupy(&self, gpu: usize, at: Option<u32>) -> u32 {
        self.spawn(gpu, at, UserKind::Compute, "python", "train.service")
    }

    /// Has the scheduler give away the first device of the instance that starts `at` a slice, or else the whole GPU.
    pub fn give(&self, name: &str, gpu: usize, at: Option<u32>) -> String {
        let gpu = self.engine().read().unwrap().gpus.swap_remove(gpu);
        let instance = gpu.mig.iter().flat_map(|mig| &mig.instances).find(|it| Some(it.placement.start) == at);
        let uuid = instance.map_or(gpu.uuid.clone(), |it| it.compute[0].uuid.clone().unwrap());
        self.scheduler.state().given.insert(uuid.clone(), name.to_owned());
        uuid
    }

    pub fn end_processes(&self) {
        self.machine(|machine| machine.users.clear());
    }

    pub fn submit(&self, request: &Request) -> Result<JobReport, Fault> {
        self.engine().apply(request, "test", drop)
    }

    #[track_caller]
    pub fn expect(&self, request: &Request, result: JobResult) -> JobReport {
        let report = self.submit(request).unwrap();
        assert_eq!(report.result, result, "{:?} {:#?}", report.fault(), self.actions());
        assert!(self.machine(|machine| machine.sessions.is_empty()), "a session is left open");
        report
    }

    #[track_caller]
    pub fn apply(&self, layout: &str) -> JobReport {
        self.expect(&Request::new(layout), JobResult::Applied)
    }

    /// Asserts that the request is refused, and that no GPU, unit or saved choice is touched.
    #[track_caller]
    pub fn refusal(&self, request: &Request) -> Fault {
        let before = (self.actions(), self.saved());
        let fault = self.submit(request).map(|report| {
            assert_eq!(report.result, JobResult::Refused, "{:?}", report.fault());
            report.error.unwrap()
        });
        assert_eq!((self.actions(), self.saved()), before);
        fault.unwrap_or_else(|fault| fault)
    }

    /// What was done to GPUs, units and the host.
    pub fn actions(&self) -> Vec<String> {
        self.trace.only(&["gpu", "stop", "start", "restart", "reboot"])
    }

    /// Read from the simulator, not through the engine. A pending mode shows as ` (pending)`.
    pub fn hardware(&self) -> Vec<String> {
        let describe = |gpu: &Gpu| contents(gpu) + if gpu.pending == gpu.enabled { "" } else { " (pending)" };
        self.machine(|machine| machine.gpus.iter().map(describe).collect())
    }

    /// Gives a GPU the contents that `hardware` would describe so.
    pub fn set_hardware(&self, gpu: usize, description: &str) {
        let contents = description.trim_end_matches(" (pending)");
        self.machine(|machine| {
            machine.force_mode(gpu, false).and_then(|()| machine.force_mode(gpu, contents != "off")).unwrap();
            for (profile, place) in contents.split(' ').filter_map(|instance| instance.split_once('@')) {
                let (start, split) = place.split_once('=').map_or((place, None), |(start, split)| (start, Some(split)));
                let widths: Option<Vec<u32>> = split.map(|it| it.chars().filter_map(|c| c.to_digit(10)).collect());
                machine.create(gpu, profile, start.parse().ok(), widths.as_deref()).unwrap();
            }
            machine.gpus[gpu].pending = (contents != "off") == (contents == description);
        });
    }

    pub fn save_choice(&self, choice: Option<&Choice>) {
        StateGuard::try_acquire(&self.store()).unwrap().unwrap().save_choice(choice).unwrap();
    }

    pub fn saved(&self) -> Option<Choice> {
        self.store().choice().unwrap()
    }

    pub fn status(&self) -> Status {
        self.engine().status(&self.engine().read())
    }

    pub fn state(&self) -> HostState {
        self.status().state
    }

    pub fn running(&self) -> Vec<String> {
        self.host.state().running.iter().cloned().collect()
    }

    #[track_caller]
    pub fn assert_clients_run(&self) {
        assert_eq!(self.running(), [KUBELET, SLURMD], "{:#?}", self.actions());
    }
}

#[track_caller]
pub fn assert_says(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    words.iter().for_each(|word| assert!(text.contains(word), "{word:?} is not in: {text}"));
}

/// A world with a `before` and an `after` unit.
pub fn with_hooks() -> World {
    let world = World::with("H100", "7g");
    ["drain.service", "resume.service"].into_iter().for_each(|unit| world.install(unit, false));
    world.configure(|settings| {
        settings.clients.before = vec!["drain.service".into()];
        settings.clients.after = vec!["resume.service".into()];
    });
    world
}
