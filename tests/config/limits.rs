//! Files that are too large, too deep or blown up by aliases are refused, within a cap on memory.

use std::process::Command;

use migd::config::Document;
use migd::model::MAX_DOCUMENT_BYTES;

use crate::{indented, mistake, only, with_entry};

const MEMORY_CAP_KIB: u32 = 128 * 1024;

fn alias_bomb(first: &str, wrap: impl Fn(String) -> String) -> String {
    let level = |n: u32| format!("a{n}: &a{n} {}\n", wrap(vec![format!("*a{}", n - 1); 9].join(",")));
    format!("a0: &a0 {first}\n{}", (1..20).map(level).collect::<String>())
}

/// `unit` repeated up to just under the size limit.
fn filled(start: &str, unit: &str, end: &str) -> String {
    format!("{start}{}{end}", unit.repeat((MAX_DOCUMENT_BYTES - start.len() - end.len()) / unit.len()))
}

fn hostile_files() -> Vec<(String, &'static str)> {
    let bomb = alias_bomb("[x]", |aliases| format!("[{aliases}]"));
    let tower: String = (1..200).map(|n| format!("a{n}: &a{n} [[[[*a{}]]]]\n", n - 1)).collect();
    let dotted = |lines| (0..lines).map(|n| format!("k{n}{} = 1\n", ".a".repeat(60))).collect::<String>();
    let repeated = |text: &str| {
        let aliases: String = (0..60).map(|n| format!("  k{n}: *t\n")).collect();
        format!("data:\n  first: &t |\n{}{aliases}", indented(text, 4))
    };
    vec![
        ("#".repeat(MAX_DOCUMENT_BYTES + 1), "larger than the limit of 1 MiB"),
        (format!("data:\n  c: |\n    mig-configs:\n{}", indented(&bomb, 6)), "too large"),
        (bomb, "too large"),
        (alias_bomb("{x: y}", |aliases| format!("{{x: [{aliases}], <<: [{aliases}]}}")), "too large"),
        (alias_bomb(&"x".repeat(500_000), |aliases| format!("[{aliases}]")), "too large"),
        ("a: &a [*a]".to_owned(), "inside its own anchor"),
        (format!("a0: &a0 x\n{tower}"), "levels deep"),
        (filled("", "[", ""), "levels deep"),
        (filled("", "- ", ""), "levels deep"),
        (filled("", "{\"a\":", ""), "levels deep"),
        (filled("a: [", "1,", "]"), "too large"),
        (filled("a = ", "[", ""), "too large"),
        (format!("a = {}", "[".repeat(9000)), "not valid TOML"),
        (dotted(7000), "too large"),
        (dotted(245), "no layouts found"),
        (format!("a = 1{}", "\n=".repeat(131_000)), "not valid TOML"),
        (repeated(&format!("[mig-configs]\n{}", dotted(100))), "too large"),
    ]
}

#[test]
#[ignore = "run by hostile_files_are_refused_under_a_memory_cap, in a process of its own"]
fn hostile_files_are_refused() {
    for (text, words) in hostile_files() {
        let start: String = text.chars().take(40).collect();
        println!("{start:?}");
        let message = Document::parse("f", &text).map(drop).expect_err(&start).message;
        assert!(message.contains(words) && message.len() < 300, "{start}: {message}");
    }
}

#[test]
fn hostile_files_are_refused_under_a_memory_cap() {
    let script = format!(
        "ulimit -d {MEMORY_CAP_KIB} && exec \"$0\" --ignored --nocapture --exact limits::hostile_files_are_refused"
    );
    let output = Command::new("sh").args(["-c", &script]).arg(std::env::current_exe().unwrap()).output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

#[test]
fn a_real_file_of_the_largest_size_is_read() {
    let layout =
        |n| format!("  layout-{n:05}:\n  - devices: [0, 1]\n    mig-enabled: true\n    mig-devices: {{1g.10gb: 7}}\n");
    let count = MAX_DOCUMENT_BYTES / layout(0).len() - 1;
    let text = format!("mig-configs:\n{}", (0..count).map(layout).collect::<String>());
    assert_eq!(Document::parse("f", &text).unwrap().layouts().filter(|(_, layout)| layout.is_ok()).count(), count);
}

#[test]
fn an_entry_lists_at_most_256_gpus() {
    let file = |gpus: u32| with_entry(&format!("mig-enabled: false, devices: {:?}", (0..gpus).collect::<Vec<_>>()));
    assert_eq!(only(&file(256)).entries[0].selector.devices.as_ref().unwrap().len(), 256);
    assert!(mistake(&file(257)).contains("more than 256 GPUs"));
}

#[test]
fn a_file_that_is_read_for_one_layout_gives_what_the_whole_file_gives() {
    let entry = |count| format!("[{{devices: all, mig-enabled: true, mig-devices: {{1g: {count}}}}}]");
    let layouts = [("a", "1"), ("b", "2"), ("bad", "x"), ("twice", "3"), ("twice", "4"), ("b", "2")];
    for count in [1, layouts.len()] {
        let lines: String = layouts[..count].iter().map(|(name, it)| format!("  {name}: {}\n", entry(it))).collect();
        let text = format!("mig-configs:\n{lines}");
        let whole = Document::parse("f", &text).unwrap();
        for name in ["a", "b", "bad", "twice", "absent", ""] {
            let part = Document::parse_for("f", &text, name).unwrap();
            assert_eq!((part.layout(name), part.only()), (whole.layout(name), whole.only()), "{name}");
            assert_eq!(part.names(), whole.names());
        }
    }
}
