//! `plan --settings`, which plans with settings that are not installed yet.

use std::fs;

use crate::harness::{Simulated, Target};
use crate::support::Sim;

#[test]
fn a_plan_goes_by_the_folder_that_it_is_given() {
    let host = Sim::new("H100-80GB");
    let folder = host.root().join("new");
    let plan = format!("plan site --json --settings {}", folder.display());
    host.run(&plan).exits(2).prints("is not a folder");

    fs::create_dir_all(folder.join("layouts.d")).unwrap();
    let layouts = "mig-configs: {site: [{devices: all, mig-enabled: true, mig-devices: {3g: 2}}]}";
    fs::write(folder.join("layouts.d/site.yaml"), layouts).unwrap();
    // Only the installed settings say where the simulated driver is.
    host.run(&plan).exits(7).prints("driver-root");
    fs::copy(host.root().join("etc/migd/config.d/00-simulator.toml"), folder.join("config.toml")).unwrap();
    let planned = host.run(&plan).exits(0).json();
    assert_eq!(planned["gpus"][0]["instances"].as_array().unwrap().len(), 2);
    host.run("plan site").exits(2);
    Simulated::new("A30").run(&plan).exits(2).prints("leave out --simulate");

    fs::write(folder.join("config.toml"), "rebot = 'always'").unwrap();
    host.run(&plan).exits(2).prints("rebot");
}
