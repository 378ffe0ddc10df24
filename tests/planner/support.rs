use migd::gpu::Driver;
use migd::gpu::sim::SimDriver;
use migd::gpu::sim::machine::{BOARDS, ComputeRule, Machine, UserKind};
use migd::model::{Counts, Fault, Gpu, GpuPlan, Observation, PlacedInstance, Step, Want};
use migd::plan::{differences, plan_gpu};

pub const RTX: &str = "RTX-PRO-6000";

pub fn mig_boards() -> impl Iterator<Item = &'static str> {
    BOARDS.iter().filter(|board| !board.profiles.is_empty()).map(|board| board.key.as_str())
}

/// `3g.40gb 1g.10gb:4`
pub fn counts(text: &str) -> Counts {
    let parse = |word: &str| {
        let (name, count) = word.split_once(':').unwrap_or((word, "1"));
        (name.parse().unwrap(), count.parse().unwrap())
    };
    text.split([' ', ',']).filter(|word| !word.is_empty()).map(parse).collect()
}

pub fn devices(text: &str) -> Want {
    Want::Devices(counts(text))
}

/// `3g.40gb@4` is whole, `3g.40gb@4=21` holds 2c + 1c, and `3g.40gb@4=` is bare.
pub fn placed(text: &str) -> Vec<PlacedInstance> {
    let parse = |word: &str| {
        let (name, rest) = word.split_once('@').unwrap();
        let (start, widths) = rest.split_once('=').unwrap_or((rest, &name[..1]));
        let compute = widths.chars().map(|width| width.to_digit(10).unwrap()).collect();
        PlacedInstance::new(name.parse().unwrap(), start.parse().unwrap(), compute)
    };
    text.split_whitespace().map(parse).collect()
}

pub fn steps(plan: &GpuPlan) -> Vec<String> {
    plan.steps.iter().map(ToString::to_string).collect()
}

/// Simulated GPUs. Unless a method names another, it acts on the first.
pub struct Sim(SimDriver);

impl Sim {
    pub fn off(spec: &str) -> Self {
        Self(SimDriver::in_memory(spec).unwrap())
    }

    /// Its driver lists no compute placements. `compute.rs` has the tests of those.
    pub fn holding(board: &str, instances: &[PlacedInstance]) -> Self {
        let sim = Self::off(board);
        sim.steer(|machine| {
            machine.gpus[0].compute_rule = Some(ComputeRule::Counted);
            machine.force_mode(0, true).unwrap();
            for it in instances {
                machine.create(0, &it.profile.to_string(), Some(it.start), Some(&it.compute)).unwrap();
            }
        });
        sim
    }

    pub fn with(board: &str, instances: &str) -> Self {
        Self::holding(board, &placed(instances))
    }

    pub fn steer<T>(&self, edit: impl FnOnce(&mut Machine) -> T) -> T {
        self.0.steer(edit).unwrap()
    }

    /// Starts a process on the `nth` compute instance of a GPU instance.
    pub fn occupy(&self, start: u32, nth: usize, pid: u32) {
        self.steer(|machine| {
            let instance = machine.gpus[0].instance_at(start).unwrap();
            let ids = (instance.id, instance.compute[nth].id);
            machine.add_user(0, Some(start), pid, UserKind::Compute).unwrap().on = Some(ids);
        });
    }

    pub fn accepts(&self, step: &Step) -> bool {
        self.0.open().unwrap().change(self.gpu().address, step).is_ok()
    }

    pub fn observe(&self) -> Observation {
        self.0.open().unwrap().observe().unwrap()
    }

    pub fn gpu(&self) -> Gpu {
        self.observe().gpus.remove(0)
    }

    pub fn plan(&self, want: &Want) -> GpuPlan {
        plan_gpu(&self.gpu(), want, &[]).unwrap()
    }

    pub fn refusal(&self, want: &Want) -> Fault {
        plan_gpu(&self.gpu(), want, &[]).unwrap_err()
    }

    /// Ends the plan's blockers and no other process, runs its steps, and checks what it promised.
    pub fn run(&self, plan: &GpuPlan, want: &Want) -> Gpu {
        self.steer(|machine| {
            machine.users.retain(|user| plan.blockers.iter().all(|it| it.holder.process().unwrap().pid != user.pid))
        });
        let mut session = self.0.open().unwrap();
        for step in &plan.steps {
            session.change(plan.address, step).unwrap_or_else(|error| panic!("{error}: {plan:#?}"));
        }
        let gpu = session.observe().unwrap().gpu(plan.address).unwrap().clone();
        assert_eq!(gpu.mig.as_ref().unwrap().placed(), plan.outcome());
        assert_eq!(differences(&gpu, want), [""; 0]);
        gpu
    }

    pub fn apply(&self, want: &Want) -> GpuPlan {
        let plan = self.plan(want);
        self.run(&plan, want);
        assert_eq!(self.plan(want).steps, [], "a second plan has nothing to do");
        plan
    }
}
