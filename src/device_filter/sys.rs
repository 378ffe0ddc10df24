//! The system calls of the filter that no library here wraps: `bpf(2)`, and the one that gives a cgroup's id.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const PROGRAM_TYPE_DEVICE: u32 = 15;
const ATTACH_TYPE_DEVICE: u32 = 6;
/// Lets other programs run beside this one and below it. An open needs the consent of them all.
const ALLOW_MULTI: u32 = 2;
const MAP_TYPE_HASH: u32 = 1;
/// An entry's memory is then not used again while the program may still be reading it.
const NO_PREALLOCATION: u32 = 1;
/// The kernel's limit for one cgroup.
const MOST_PROGRAMS: usize = 64;

pub const MOST_ENTRIES: usize = 8192;
pub const VALUE_WORDS: usize = 35;

pub type Key = [u64; 2];
pub type Value = [u32; VALUE_WORDS];

#[derive(Clone, Copy)]
enum Command {
    CreateMap = 0,
    Look = 1,
    Update = 2,
    Delete = 3,
    NextKey = 4,
    Load = 5,
    Attach = 8,
    Detach = 9,
    OpenProgram = 13,
    OpenMap = 14,
    Describe = 15,
    Query = 16,
}

/// A `union bpf_attr` or a `struct bpf_prog_info`, filled in by the offsets of `linux/bpf.h`. It borrows what it points to.
#[repr(C, align(8))]
struct Fields<'a>([u8; 128], PhantomData<&'a ()>);

impl<'a> Fields<'a> {
    fn new() -> Self {
        Self([0; 128], PhantomData)
    }

    fn bytes(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..offset + bytes.len()].copy_from_slice(bytes);
        self
    }

    fn number(self, offset: usize, number: u32) -> Self {
        self.bytes(offset, &number.to_ne_bytes())
    }

    fn file(self, offset: usize, file: &'a OwnedFd) -> Self {
        self.bytes(offset, &file.as_raw_fd().to_ne_bytes())
    }

    fn input<T>(self, offset: usize, data: &'a [T]) -> Self {
        self.bytes(offset, &(data.as_ptr().expose_provenance() as u64).to_ne_bytes())
    }

    fn output<T>(self, offset: usize, data: &'a mut [T]) -> Self {
        self.bytes(offset, &(data.as_mut_ptr().expose_provenance() as u64).to_ne_bytes())
    }

    fn call(mut self, command: Command) -> io::Result<i32> {
        // SAFETY: each caller in this file passes buffers of the sizes that it tells the kernel, or that the map was
        // made with, and `'a` keeps them alive.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, self.0.as_mut_ptr(), self.0.len()) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
    }

    fn open(self, command: Command) -> io::Result<OwnedFd> {
        // SAFETY: these commands return a new descriptor.
        self.call(command).map(|number| unsafe { OwnedFd::from_raw_fd(number) })
    }
}

/// A hash map in the kernel.
pub struct Map(OwnedFd);

impl Map {
    pub fn new() -> io::Result<Self> {
        let sizes = Fields::new().number(4, size_of::<Key>() as u32).number(8, size_of::<Value>() as u32);
        let fields = sizes.number(0, MAP_TYPE_HASH).number(12, MOST_ENTRIES as u32).number(16, NO_PREALLOCATION);
        fields.bytes(28, b"migd").open(Command::CreateMap).map(Self)
    }

    pub fn descriptor(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn keys(&self) -> io::Result<Vec<Key>> {
        let mut keys: Vec<Key> = Vec::new();
        // The kernel starts over when another process has just deleted the last key, so this may repeat some.
        while keys.len() < 2 * MOST_ENTRIES {
            let mut next = Key::default();
            let fields = keys.last().map_or(Fields::new().file(0, &self.0), |last| self.at(last));
            match unless_absent(fields.output(16, &mut next).call(Command::NextKey))? {
                Some(_) => keys.push(next),
                None => break,
            }
        }
        Ok(keys)
    }

    pub fn get(&self, key: &Key) -> io::Result<Option<Value>> {
        let mut value = [0; VALUE_WORDS];
        Ok(unless_absent(self.at(key).output(16, &mut value).call(Command::Look))?.map(|_| value))
    }

    pub fn set(&self, key: &Key, value: &Value) -> io::Result<()> {
        self.at(key).input(16, value).call(Command::Update).map(drop)
    }

    pub fn remove(&self, key: &Key) -> io::Result<()> {
        unless_absent(self.at(key).call(Command::Delete)).map(drop)
    }

    fn at<'a>(&'a self, key: &'a Key) -> Fields<'a> {
        Fields::new().file(0, &self.0).input(8, key)
    }
}

/// A cgroup-device program in the kernel.
pub struct Program {
    file: OwnedFd,
    pub name: String,
    map_id: u32,
}

impl Program {
    /// Loads a program and attaches it. It stays until it is detached, or the cgroup is removed.
    pub fn attach(cgroup: &OwnedFd, name: &str, code: &[[u8; 8]]) -> io::Result<()> {
        let fields = Fields::new().number(0, PROGRAM_TYPE_DEVICE).number(4, code.len() as u32).input(8, code);
        let name = &name.as_bytes()[..name.len().min(15)];
        let file = fields.input(16, b"Apache-2.0\0").bytes(48, name).open(Command::Load)?;
        attachment(cgroup, &file).number(12, ALLOW_MULTI).call(Command::Attach).map(drop)
    }

    /// Those that are attached to this very cgroup.
    pub fn attached(cgroup: &OwnedFd) -> io::Result<Vec<Self>> {
        let mut ids = [0u32; MOST_PROGRAMS];
        let fields = Fields::new().file(0, cgroup).number(4, ATTACH_TYPE_DEVICE).number(24, MOST_PROGRAMS as u32);
        fields.output(16, &mut ids).call(Command::Query)?;
        ids.into_iter().take_while(|id| *id != 0).filter_map(|id| unless_absent(Self::of(id)).transpose()).collect()
    }

    pub fn detach(&self, cgroup: &OwnedFd) -> io::Result<()> {
        unless_absent(attachment(cgroup, &self.file).call(Command::Detach)).map(drop)
    }

    /// The program's map. One that [`Map::new`] would not have made is refused, since the kernel goes by its sizes.
    pub fn map(&self) -> io::Result<Map> {
        let (file, mut facts) = (Fields::new().number(0, self.map_id).open(Command::OpenMap)?, [0u32; 4]);
        Fields::new().file(0, &file).number(4, 16).output(8, &mut facts).call(Command::Describe)?;
        match facts {
            [MAP_TYPE_HASH, _, key, value] if [key, value] == [size_of::<Key>() as u32, size_of::<Value>() as u32] => {
                Ok(Map(file))
            }
            _ => Err(io::Error::other(format!("the program {} has a map of another kind", self.name))),
        }
    }

    fn of(id: u32) -> io::Result<Self> {
        let (file, mut map_id) = (Fields::new().number(0, id).open(Command::OpenProgram)?, [0u32]);
        let mut facts = Fields::new().number(52, 1).output(56, &mut map_id);
        Fields::new().file(0, &file).number(4, 80).output(8, &mut facts.0).call(Command::Describe)?;
        let name = facts.0[64..80].iter().take_while(|byte| **byte != 0).map(|byte| char::from(*byte)).collect();
        Ok(Self { file, name, map_id: map_id[0] })
    }
}

fn attachment<'a>(cgroup: &'a OwnedFd, program: &'a OwnedFd) -> Fields<'a> {
    Fields::new().file(0, cgroup).file(4, program).number(8, ATTACH_TYPE_DEVICE)
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

/// The number by which a program knows a cgroup. It is not used again within a boot.
pub fn cgroup_id(folder: &Path) -> io::Result<u64> {
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        id: u64,
    }
    let path = CString::new(folder.as_os_str().as_bytes())?;
    let (mut handle, mut mount) = (Handle { length: 8, kind: 0, id: 0 }, 0 as libc::c_int);
    // SAFETY: `path` is a C string, and `handle` is a `struct file_handle` with as many bytes as it states.
    let result = unsafe {
        libc::syscall(libc::SYS_name_to_handle_at, libc::AT_FDCWD, path.as_ptr(), &raw mut handle, &raw mut mount, 0)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(handle.id) }
}
