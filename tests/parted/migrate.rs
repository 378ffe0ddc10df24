//! `migctl migrate` under a root. `tests/host/test_migrate.py` has it under systemd.

use std::fs;
use std::os::unix::fs::symlink;

use crate::{Host, LAYOUTS};

const OVERRIDE: &str = "etc/systemd/system/nvidia-mig-manager.service.d/override.conf";
const STAND_DOWN: &str = "etc/systemd/system/nvidia-mig-manager.service.d/zz-migd.conf";
const LINK: &str = "etc/systemd/system/multi-user.target.wants/nvidia-mig-manager.service";
const UNIT: &str = "/usr/lib/systemd/system/nvidia-mig-manager.service";
const SETTINGS: &str = "etc/migd/config.d/50-nvidia-mig-manager.toml";
const COPY: &str = "etc/migd/layouts.d/50-nvidia-mig-manager.yaml";
const RECORD: &str = "var/lib/migd/migration.json";
const SITE: &str = "\"MIG_PARTED_CONFIG_FILE=/srv/my layouts.yaml\" MIG_PARTED_SELECTED_CONFIG=halves";

fn old_host(environment: &str) -> Host {
    let host = Host::new("2xA100-80GB");
    host.ctl("create all 3g.40gb,3g.40gb");
    host.write("srv/my layouts.yaml", LAYOUTS);
    host.write("etc/nvidia-mig-manager/service.sh", "");
    host.write(
        OVERRIDE,
        &format!("[Service]\n#Environment=MIG_PARTED_SELECTED_CONFIG=old\nEnvironment={environment}\n"),
    );
    fs::create_dir_all(host.root().join(LINK).parent().unwrap()).unwrap();
    symlink(UNIT, host.root().join(LINK)).unwrap();
    host
}

fn settings(host: &Host) -> toml::Table {
    host.read(SETTINGS).parse().unwrap()
}

#[track_caller]
fn assert_is_as_before(host: &Host) {
    assert_eq!([SETTINGS, COPY, STAND_DOWN, RECORD].map(|path| host.has(path)), [false; 4]);
    assert_eq!(fs::read_link(host.root().join(LINK)).unwrap().to_str(), Some(UNIT));
}

#[test]
fn a_host_is_adopted_and_given_back() {
    let host = old_host(SITE);
    let preview = host.migctl("migrate --dry-run").ok().stdout;
    assert!(
        preview.contains(SETTINGS) && preview.contains("    layout = \"halves\"") && preview.contains(LINK),
        "{preview}"
    );
    assert_is_as_before(&host);

    assert_eq!(host.migctl("migrate").ok().warns("hooks.sh").stderr.lines().count(), 1);
    assert_eq!((settings(&host), host.read(COPY)), (toml::toml!(layout = "halves"), LAYOUTS.to_owned()));
    assert!(!host.has(LINK) && host.has(STAND_DOWN));
    host.migctl("assert halves").ok();
    assert_eq!(host.migctl("--json migrate").json()["changed"], false);

    host.migctl("migrate --undo").ok();
    assert_is_as_before(&host);
    host.migctl("migrate --undo").fails(2, "nothing to undo");
    assert_eq!(host.counter("changes"), 0);
}

#[test]
fn a_selection_that_differs_from_the_gpus_is_a_warning() {
    let host = old_host("MIG_PARTED_SELECTED_CONFIG=all-7g.80gb");
    host.write(
        "etc/nvidia-mig-manager/config.yaml",
        &format!("# DO NOT EDIT: Auto-generated\n{}", LAYOUTS.replace("whole:", "all-7g.80gb:")),
    );
    host.migctl("migrate")
        .ok()
        .warns("\"all-7g.80gb\" differs from what GPU 0,1 holds now, and the next boot applies it");
    assert_eq!((host.has(COPY), host.counter("changes")), (false, 0));
}

#[test]
fn the_selection_that_the_old_package_ships_is_not_adopted() {
    let host = old_host("MIG_PARTED_SELECTED_CONFIG=all-disabled");
    host.migctl("migrate").ok().warns("only the old package's default");
    assert_eq!(settings(&host).get("layout"), None);
}

#[test]
fn an_undo_leaves_the_boot_to_one_manager() {
    for is_installed in [true, false] {
        let host = old_host(SITE);
        host.migctl("migrate").ok();
        host.migctl("apply halves").ok();
        if !is_installed {
            fs::remove_dir_all(host.root().join("etc/nvidia-mig-manager")).unwrap();
        }
        host.migctl("migrate --undo --dry-run").ok();
        assert!(host.has("etc/migd/selected.toml"));
        host.migctl("migrate --undo").ok();
        assert_eq!((host.has("etc/migd/selected.toml"), host.counter("changes")), (!is_installed, 0));
    }
}

#[test]
fn a_selection_that_no_boot_applied_is_not_adopted() {
    let host = old_host("MIG_PARTED_SELECTED_CONFIG=all-disabled");
    fs::remove_file(host.root().join(LINK)).unwrap();
    host.migctl("migrate").ok().warns("is not enabled");
    assert_eq!(settings(&host).get("layout"), None);
}

#[test]
fn clients_are_carried_over_and_custom_hooks_are_named() {
    let host = old_host(SITE);
    host.write("etc/migd/config.toml", "clients = {stop = ['kubelet'], stop-for-mode = ['nvsm*']}");
    let script = "driver_services=(\n nvsm.service\n \"nvidia-persistenced\" # resets (all)\n)\nk8s_services=(kubelet.service $X)\nk8s_services+=(trainer.service)\n";
    host.write("etc/nvidia-mig-manager/hooks.sh", script);
    let hooks =
        "hooks: {apply-exit: [{command: bash, args: [-c, 'source hooks.sh; apply-exit']}, {command: /opt/notify}]}";
    host.write("etc/nvidia-mig-manager/hooks.yaml", hooks);

    let outcome = host.migctl("migrate").ok().warns("the apply-exit hook `/opt/notify` is not carried over");
    assert!(!outcome.warns("\"$X\" is not a unit name").stderr.contains("source hooks.sh"));
    let expected = toml::toml! {
        extend-stop = ["trainer.service"]
        extend-stop-for-mode = ["nvidia-persistenced.service"]
    };
    assert_eq!(settings(&host)["clients"], expected.into());
}

#[test]
fn after_the_old_package_was_replaced() {
    let host = old_host(SITE);
    fs::remove_dir_all(host.root().join("etc/nvidia-mig-manager")).unwrap();
    fs::rename(host.root().join(OVERRIDE), host.root().join(format!("{OVERRIDE}.rpmsave"))).unwrap();
    host.migctl("migrate --dry-run").ok().warns("hooks.sh is gone");
    assert_eq!(host.migctl("--json migrate").json()["layout"], "halves");
    assert!(!host.has(STAND_DOWN));
}

#[test]
fn a_refusal_leaves_the_old_service_in_charge() {
    for (environment, words) in [
        ("", "nothing to migrate"),
        (&SITE.replace("halves", "halfs"), "did you mean \"halves\"?"),
        (&SITE.replace("my ", ""), "cannot read"),
    ] {
        let host = old_host(environment);
        host.migctl("migrate").fails(2, words);
        assert_is_as_before(&host);
    }
    let host = old_host(SITE);
    host.write(SETTINGS, "# mine\n");
    host.migctl("migrate").fails(2, "already exists");
    assert_eq!((host.read(SETTINGS).as_str(), host.has(LINK)), ("# mine\n", true));
}

#[test]
fn a_record_of_format_1_is_finished_and_undone() {
    let record = include_str!("migration-1.json");
    let host = old_host(SITE);
    host.write(RECORD, record);
    host.migctl("migrate").ok();
    assert_eq!((host.read(SETTINGS).as_str(), host.has(LINK)), ("layout = \"all-balanced\"\n", false));

    host.write(SETTINGS, "reboot = 'never'\n");
    host.migctl("migrate --undo").ok();
    assert_is_as_before(&host);
    assert_eq!(host.read(&format!("{SETTINGS}.save")), "reboot = 'never'\n");

    host.write(RECORD, &record.replace("\"format\": 1", "\"format\": 2"));
    host.migctl("migrate --undo").fails(2, "has format 2");
}

#[test]
fn units_that_the_minimal_hooks_never_stopped_are_not_made_clients() {
    let host = old_host(SITE);
    host.write("etc/nvidia-mig-manager/hooks.sh", "k8s_services=(trainer.service)\n");
    symlink("hooks-minimal.yaml", host.root().join("etc/nvidia-mig-manager/hooks.yaml")).unwrap();
    host.migctl("migrate").ok().warns("stops no unit");
    assert_eq!(settings(&host), toml::toml!(layout = "halves"));
}
