//! The filter's BPF instructions. They are generated, so that building migd needs no BPF compiler.
//!
//! What changes only with the layout is in the instructions, and what changes with each lease is in the map.

use std::collections::BTreeSet;

use super::entries::{Device, JOB_OFFSET, range_offsets};
use crate::model::digest;

// Opcodes. Those that end in `_R` take a register, and the others a constant.
const LOAD_32: u8 = 0x61;
const LOAD_64: u8 = 0x79;
const LOAD_MAP: u8 = 0x18;
const STORE_64: u8 = 0x7a;
const STORE_64_R: u8 = 0x7b;
const SET: u8 = 0xb7;
const SET_32: u8 = 0xb4;
const SET_R: u8 = 0xbf;
const SET_32_R: u8 = 0xbc;
const ADD: u8 = 0x07;
const AND: u8 = 0x57;
const OR_R: u8 = 0x4f;
const SHIFT_LEFT: u8 = 0x67;
const IF_EQUAL: u8 = 0x15;
const IF_EQUAL_R: u8 = 0x1d;
const IF_UNEQUAL: u8 = 0x55;
const IF_UNEQUAL_R: u8 = 0x5d;
const IF_ABOVE: u8 = 0x25;
const IF_BELOW: u8 = 0xa5;
const IF_BELOW_R: u8 = 0xad;
const IF_AT_MOST: u8 = 0xb5;
const IF_AT_MOST_R: u8 = 0xbd;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

// Registers. A call takes `FIRST` and `SECOND`, and keeps those from 6 on.
const RESULT: u8 = 0;
const FIRST: u8 = 1;
const SECOND: u8 = 2;
const VALUE: u8 = 6;
const DEVICE: u8 = 7;
const UID: u8 = 8;
const STACK: u8 = 10;

// The kernel's functions.
const LOOK_UP: i32 = 1;
const CURRENT_UID: i32 = 15;
const CURRENT_CGROUP: i32 = 80;

// Bits of the request's first word.
const CHARACTER_DEVICE: i32 = 2;
const READ_OR_WRITE: i32 = 6 << 16;
/// As the source of `LOAD_MAP`, it says that the constant is a map's descriptor.
const DESCRIPTOR: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    Guarded,
    Unconfined,
    Deny,
    Allow,
}

/// What a program is made from.
pub struct Source<'a> {
    /// The first and the last device of each run, in order.
    runs: Vec<(u32, u32)>,
    trusted: &'a BTreeSet<u32>,
}

impl<'a> Source<'a> {
    pub fn new(guarded: &BTreeSet<Device>, trusted: &'a BTreeSet<u32>) -> Self {
        let mut runs: Vec<(u32, u32)> = Vec::new();
        for Device(device) in guarded {
            match runs.last_mut() {
                Some((_, last)) if *last + 1 == *device => *last = *device,
                _ => runs.push((*device, *device)),
            }
        }
        Self { runs, trusted }
    }

    /// Tells programs apart, also those of different releases.
    pub fn digest(&self) -> String {
        digest(&self.assemble(0))
    }

    pub fn assemble(&self, map: i32) -> Vec<[u8; 8]> {
        let mut code = Code::default();
        self.allow_unguarded(&mut code);
        code.mark(Label::Guarded);
        self.allow_trusted(&mut code);
        deny_unleased(&mut code, map);
        deny_other_jobs(&mut code, map);
        allow_owner(&mut code);
        allow_container(&mut code, map);
        for (label, verdict) in [(Label::Deny, 0), (Label::Allow, 1)] {
            code.mark(label);
            code.push(SET, RESULT, 0, 0, verdict);
            code.push(EXIT, 0, 0, 0, 0);
        }
        code.0
    }

    /// `FIRST` points to the request: the kinds of device and of access, the major and the minor. `mknod` is allowed.
    fn allow_unguarded(&self, code: &mut Code) {
        for bits in [CHARACTER_DEVICE, READ_OR_WRITE] {
            code.push(LOAD_32, SECOND, FIRST, 0, 0);
            code.push(AND, SECOND, 0, 0, bits);
            code.jump(IF_EQUAL, SECOND, 0, 0, Label::Allow);
        }
        code.push(LOAD_32, DEVICE, FIRST, 4, 0);
        code.push(SHIFT_LEFT, DEVICE, 0, 0, Device::MINOR_BITS as i32);
        code.push(LOAD_32, SECOND, FIRST, 8, 0);
        code.push(OR_R, DEVICE, SECOND, 0, 0);
        // The kernel refuses code that no jump reaches, so with no run there is an empty one.
        let (&(first, last), earlier) = self.runs.split_last().unwrap_or((&(1, 0), &[]));
        for &(first, last) in earlier {
            code.jump(IF_BELOW, DEVICE, 0, first as i32, Label::Allow);
            code.jump(IF_AT_MOST, DEVICE, 0, last as i32, Label::Guarded);
        }
        code.jump(IF_BELOW, DEVICE, 0, first as i32, Label::Allow);
        code.jump(IF_ABOVE, DEVICE, 0, last as i32, Label::Allow);
    }

    /// The kernel gives the real uid as the host knows it, whatever the process's user namespace.
    fn allow_trusted(&self, code: &mut Code) {
        code.push(CALL, 0, 0, 0, CURRENT_UID);
        code.push(SET_32_R, UID, RESULT, 0, 0);
        for uid in self.trusted {
            code.push(SET_32, FIRST, 0, 0, *uid as i32);
            code.jump(IF_EQUAL_R, UID, FIRST, 0, Label::Allow);
        }
    }
}

/// Leaves the device's value in `VALUE`.
fn deny_unleased(code: &mut Code, map: i32) {
    code.push(STORE_64, STACK, 0, -16, 0);
    code.push(STORE_64_R, STACK, DEVICE, -8, 0);
    look_up(code, map);
    code.jump(IF_EQUAL, RESULT, 0, 0, Label::Deny);
    code.push(SET_R, VALUE, RESULT, 0, 0);
}

fn deny_other_jobs(code: &mut Code, map: i32) {
    code.push(LOAD_32, FIRST, VALUE, JOB_OFFSET, 0);
    code.jump(IF_EQUAL, FIRST, 0, 0, Label::Unconfined);
    code.push(CALL, 0, 0, 0, CURRENT_CGROUP);
    code.push(STORE_64_R, STACK, RESULT, -16, 0);
    code.push(STORE_64, STACK, 0, -8, 0);
    look_up(code, map);
    code.jump(IF_EQUAL, RESULT, 0, 0, Label::Unconfined);
    code.push(LOAD_32, FIRST, VALUE, JOB_OFFSET, 0);
    code.push(LOAD_32, SECOND, RESULT, JOB_OFFSET, 0);
    code.jump(IF_UNEQUAL_R, FIRST, SECOND, 0, Label::Deny);
    code.mark(Label::Unconfined);
}

fn allow_owner(code: &mut Code) {
    for offset in range_offsets() {
        code.push(LOAD_32, FIRST, VALUE, offset, 0);
        code.push(IF_BELOW_R, UID, FIRST, 2, 0);
        code.push(LOAD_32, FIRST, VALUE, offset + 4, 0);
        code.jump(IF_AT_MOST_R, UID, FIRST, 0, Label::Allow);
    }
}

fn allow_container(code: &mut Code, map: i32) {
    code.push(CALL, 0, 0, 0, CURRENT_CGROUP);
    code.jump(IF_EQUAL, RESULT, 0, 0, Label::Deny);
    code.push(STORE_64_R, STACK, RESULT, -16, 0);
    code.push(LOAD_64, FIRST, VALUE, 0, 0);
    code.push(STORE_64_R, STACK, FIRST, -8, 0);
    look_up(code, map);
    code.jump(IF_UNEQUAL, RESULT, 0, 0, Label::Allow);
}

/// Looks up the key at the top of the stack.
fn look_up(code: &mut Code, map: i32) {
    code.push(LOAD_MAP, FIRST, DESCRIPTOR, 0, map);
    code.push(0, 0, 0, 0, 0);
    code.push(SET_R, SECOND, STACK, 0, 0);
    code.push(ADD, SECOND, 0, 0, -16);
    code.push(CALL, 0, 0, 0, LOOK_UP);
}

/// Little-endian instructions, and the jumps among them with their labels. Every jump goes forward.
#[derive(Default)]
struct Code(Vec<[u8; 8]>, Vec<(usize, Label)>);

impl Code {
    fn push(&mut self, opcode: u8, target: u8, source: u8, offset: i16, constant: i32) {
        let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), constant.to_le_bytes());
        self.0.push([opcode, source << 4 | target, a, b, c, d, e, f]);
    }

    fn jump(&mut self, opcode: u8, target: u8, source: u8, constant: i32, label: Label) {
        self.1.push((self.0.len(), label));
        self.push(opcode, target, source, 0, constant);
    }

    /// Points the jumps to `label` at the next instruction.
    fn mark(&mut self, label: Label) {
        let here = self.0.len();
        for (at, _) in self.1.iter().filter(|(_, to)| *to == label) {
            self.0[*at][2..4].copy_from_slice(&((here - at - 1) as i16).to_le_bytes());
        }
    }
}
