//! What a CDI device takes from NVIDIA's spec.

use serde_json::{Value, json};

use crate::world::*;

const VOID: &str = "NVIDIA_VISIBLE_DEVICES=void";

fn spec(world: &World) -> Value {
    serde_json::from_str(&world.disk.text("/run/cdi/migd.instance.infer.json").unwrap()).unwrap()
}

fn nvidias(devices: Value, edits: Value) -> String {
    json!({"cdiVersion": "0.7.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits}).to_string()
}

#[test]
fn a_device_takes_the_common_edits_of_the_spec_whose_files_are_there() {
    let world = World::new("H100");
    world.change(&serve(&["1g:_infer"]));
    let alone = spec(&world);
    assert_eq!(alone["containerEdits"], json!({"env": [VOID]}));
    assert_eq!(alone["devices"][0]["containerEdits"]["env"], json!(["MIGD_INSTANCE=infer"]));

    let mounts = |path: &str| json!([{"hostPath": path, "containerPath": "/usr/lib/libcuda.so"}]);
    world.disk.put("/etc/cdi/a.yaml", "cdiVersion: 0.5.0\nkind: other.example/card\ncontainerEdits: {env: [A=1]}\n");
    world
        .disk
        .put("/etc/cdi/b.yaml", &nvidias(json!([]), json!({"env": ["B=1", VOID], "mounts": mounts("/dev/null")})));
    world.disk.put("/run/cdi/broken.json", "{");
    world.disk.put("/run/cdi/old.json", &nvidias(json!([]), json!({"mounts": mounts("/no/libcuda.so.1")})));
    world.engine().follow_nvidia_spec();
    let spec = spec(&world);
    assert_eq!([&spec["kind"], &spec["cdiVersion"]], ["nvidia.com/migd", "0.7.0"]);
    assert_eq!(spec["containerEdits"], json!({"env": ["B=1", VOID], "mounts": mounts("/dev/null")}));
    assert_eq!(spec["devices"], alone["devices"]);
}

#[test]
fn only_an_integrated_gpus_entry_adds_its_nodes() {
    let nodes = |names: &[&str]| Value::from_iter(names.iter().map(|name| json!({"path": format!("/dev/{name}")})));
    let device = |name: &str, names: &[&str]| json!({"name": name, "containerEdits": {"deviceNodes": nodes(names)}});
    let edits = |devices: &dyn Fn(&str) -> Value| {
        let world = World::new("H100");
        let gpu = format!("nvidia{}", world.machine(|machine| machine.gpu(0).unwrap().minor));
        world.disk.put("/run/cdi/nvidia.yaml", &nvidias(devices(&gpu), json!({})));
        world.change(&serve(&["1g:_infer"]));
        (spec(&world)["containerEdits"]["deviceNodes"].clone(), gpu)
    };
    let (jetson, gpu) = edits(&|gpu| {
        let own = device("0", &[gpu, "nvidiactl", "nvidia-caps/nvidia-cap3", "nvmap"]);
        json!([device("all", &[gpu, "nvidia99", "nvidiactl"]), device("1", &["nvidia99", "nvidiactl"]), own])
    });
    assert_eq!(jetson, nodes(&[&gpu, "nvidiactl", "nvmap"]));
    assert_eq!(edits(&|gpu| json!([device("0:0", &[gpu, "nvidia-caps/nvidia-cap3", "dri/card1"])])).0, Value::Null);
}
