//! What is written is read back the same, and no text makes a parser panic.

use migd::config::{Document, Format, parse_inline, render};
use migd::model::{Counts, Entry, Filter, GpuRef, Layout, PciAddress, PlacedInstance, ProfileName, Selector, Want};
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::DGX;

fn profile() -> impl Strategy<Value = ProfileName> {
    let suffix = select(&["", "+me", "-me", "+gfx", "+me.all"][..]);
    (1..=8u32, option::of(1..300u32), suffix, 1..=8u32).prop_map(|(slices, memory_gb, suffix, width)| {
        ProfileName { memory_gb, suffix: suffix.into(), ..ProfileName::plain(slices) }.with_compute(width.min(slices))
    })
}

fn address() -> impl Strategy<Value = PciAddress> {
    (0..0x2_0000u32, any::<u8>(), 0..32u8, 0..8u8).prop_map(|(domain, bus, device, function)| PciAddress {
        domain,
        bus,
        device,
        function,
    })
}

fn device() -> impl Strategy<Value = GpuRef> {
    let uuid = "GPU-[0-9a-f]{8}-[0-9a-f]{4}".prop_map(GpuRef::Uuid);
    prop_oneof![(0..256u32).prop_map(GpuRef::Index), address().prop_map(GpuRef::Address), uuid]
}

fn filter() -> impl Strategy<Value = Filter> {
    let id = (1..=0xffff_u32, prop::option::of(0x1_0000_u32..))
        .prop_map(|(device, subsystem)| Filter::PciId { device: device << 16 | 0x10de, subsystem });
    prop_oneof![id, "[A-Z][0-9]{2,4}([ ,:#-][A-Za-z]{1,4})?".prop_map(Filter::Product)]
}

fn counts() -> impl Strategy<Value = Counts> {
    btree_map(profile(), 1..8u32, 0..4)
}

fn entry() -> impl Strategy<Value = Entry> {
    let placed = (profile(), 0..8u32, 0..3usize).prop_map(|(device, start, split)| {
        let compute = [vec![], vec![device.width()], vec![1; device.slices as usize]][split].clone();
        PlacedInstance::new(device.gpu_instance(), start, compute)
    });
    let want = prop_oneof![
        Just(Want::Disabled),
        Just(Want::Keep),
        counts().prop_map(Want::Devices),
        vec(placed, 0..3).prop_map(Want::Placed)
    ];
    (option::of(vec(device(), 0..4)), vec(filter(), 0..3), want)
        .prop_map(|(devices, filters, want)| Entry { selector: Selector { devices, filters }, want })
}

fn layout() -> impl Strategy<Value = Layout> {
    let awkward =
        select(&["yes", "null", "~", "1.0", "<<", "a: b", "#1", "data", "é \"x\""][..]).prop_map(String::from);
    (prop_oneof![awkward, "[!-~]{1,12}"], vec(entry(), 1..4)).prop_map(|(name, entries)| Layout { name, entries })
}

fn almost_a_word() -> impl Strategy<Value = String> {
    "(MIG |GPU-|0x|10de:|[0-9]{1,11}|[cg]|gb|me|[-+.,: ]|\\PC){0,8}"
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn profiles_are_read_in_any_case(profile in profile()) {
        for text in [profile.to_string(), format!("MIG {profile}"), format!(" {profile} ").to_uppercase()] {
            prop_assert_eq!(text.parse(), Ok(profile.clone()));
        }
    }

    #[test]
    fn selectors_are_read_back(device in device(), filter in filter()) {
        prop_assert_eq!(device.to_string().to_uppercase().parse(), Ok(device));
        prop_assert_eq!(filter.to_string().parse(), Ok(filter));
    }

    #[test]
    fn addresses_are_read_as_each_tool_prints_them(address in address()) {
        let slot = format!("{:02X}:{:02X}.{}", address.bus, address.device, address.function);
        prop_assert_eq!(format!("{:08X}:{slot}", address.domain).parse(), Ok(address));
        prop_assert_eq!(slot.to_lowercase().parse(), Ok(PciAddress { domain: 0, ..address }));
    }

    #[test]
    fn whatever_is_accepted_means_the_same_once_stored(text in almost_a_word()) {
        if let Ok(profile) = text.parse::<ProfileName>() {
            prop_assert_eq!(profile.to_string().parse(), Ok(profile));
        }
        if let Ok(device) = text.parse::<GpuRef>() {
            prop_assert_eq!(device.to_string().parse(), Ok(device));
        }
        if let Ok(filter) = text.parse::<Filter>() {
            prop_assert_eq!(filter.to_string().parse(), Ok(filter));
        }
        if let Some(Ok(layout)) = parse_inline(&text) {
            prop_assert_eq!(parse_inline(&layout.name), Some(Ok(layout)));
        }
    }

    #[test]
    fn inline_counts_add_up(items in vec((profile(), 1..8u32), 1..6)) {
        let text: Vec<String> = items.iter().map(|(profile, count)| format!("{profile}:{count}")).collect();
        let mut expected = Counts::new();
        for (profile, count) in items {
            *expected.entry(profile).or_default() += count;
        }
        let layout = parse_inline(&text.join(",")).unwrap().unwrap();
        prop_assert_eq!(&layout.entries[0].want, &Want::Devices(expected));
        prop_assert_eq!(parse_inline(&layout.name), Some(Ok(layout)));
    }

    #[test]
    fn rendered_files_are_read_back(layout in layout()) {
        for format in [Format::Yaml, Format::Json, Format::Toml] {
            let text = render(std::slice::from_ref(&layout), format).unwrap();
            prop_assert_eq!(Document::parse("f", &text).and_then(|file| file.only()), Ok(layout.clone()), "{}", text);
        }
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_at_one_of_its_lines(at in 0..DGX.len() - 9, cut in 0..9usize, junk in "[ -~\t\né]{0,3}") {
        let text = format!("{}{junk}{}", &DGX[..at], &DGX[at + cut..]);
        let checked = Document::parse("f", &text).and_then(|file| file.layouts().try_for_each(|(_, it)| it.map(drop)));
        if let Err(fault) = checked {
            let line: usize = fault.message.split(':').nth(1).unwrap().parse().unwrap();
            prop_assert!((1..=text.lines().count() + 1).contains(&line), "{}", fault);
        }
    }
}
