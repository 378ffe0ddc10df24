//! The help text, which is also the answer to a command that is not understood.

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const USAGE: &str = "usage: simctl COMMAND; tests/nvml-sim/README.md has the keys
  init SPEC|@REPORT [KEY=VALUE...] | boards | show | log | caps | pci DIR | modules DIR
  set KEY=VALUE... | delays baseline|none|KEY=SECONDS... | reboot | reload
  gpu GPUS KEY=VALUE... | profile GPUS NAME KEY=VALUE... | passthrough GPUS [off|KEY=VALUE...] | add SPEC | remove GPUS
  mode GPUS on|off | create GPUS PROFILES [at=N] [compute=[N,...]] | destroy GPUS [at=N]
  busy GPUS [at=N] [ci=N] [pid=N] [kind=KIND] | idle GPUS | run GPUS [at=N] [ci=N] [kind=KIND] [-- COMMAND...]
    both also take [memory-mib=N] [sm=PERCENT] [tensor=PERCENT] [bandwidth=PERCENT]
  fault CALL fail|ignore|held|hang|crash|pause [code=N] [nth=N] [times=N|forever] [gpu=N] [after=true]
  clear-faults | wait-paused [SECONDS] | release";
