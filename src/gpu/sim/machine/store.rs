//! Keeps a machine in memory, or in a JSON file that processes share.
//!
//! Beside `state.json` lie `state.lock`, which is the driver's one lock, `state.log` and the folder `state.leases`.
//! Each write replaces the file, so a killed writer tears nothing and a reader needs one `stat` to trust its copy.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{Machine, Record, User};

/// The place where a machine is kept.
pub struct Store {
    cache: Mutex<Cache>,
    /// `None` in memory.
    path: Option<PathBuf>,
    boot_id: String,
    clock: fn() -> f64,
    pub(super) needs_sockets: bool,
}

#[derive(Default)]
struct Cache {
    machine: Machine,
    /// The inode that `machine` came from, held open so that its number is not reused.
    source: Option<(u64, File)>,
}

impl Store {
    pub fn in_memory(machine: Machine, clock: fn() -> f64) -> Self {
        Self {
            cache: Mutex::new(Cache { machine, source: None }),
            path: None,
            boot_id: String::new(),
            clock,
            needs_sockets: false,
        }
    }

    /// A store in a file, which is not read yet. A file that another boot of the kernel wrote describes a machine that
    /// has since rebooted.
    pub fn at(path: &Path, clock: fn() -> f64) -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned();
        Self { cache: Mutex::default(), path: Some(path.to_owned()), boot_id, clock, needs_sockets: false }
    }

    /// Makes changes depend on the daemons' sockets. This is for the library and nvidia-smi, which ask a daemon to let
    /// go of a GPU through its socket.
    pub fn needing_sockets(self) -> Self {
        Self { needs_sockets: true, ..self }
    }

    /// The file's format version, if a later release wrote it. Such a file must not be replaced.
    pub fn later_version(&self) -> Option<u32> {
        #[derive(serde::Deserialize)]
        struct Header {
            version: u32,
        }
        let Header { version } = serde_json::from_slice(&fs::read(self.path.as_ref()?).ok()?).ok()?;
        (version > Machine::VERSION).then_some(version)
    }

    /// Starts afresh with `machine`, unless there is a stored one to `keep`.
    pub fn install(&self, mut machine: Machine, keep: impl FnOnce(&Machine) -> bool) -> io::Result<()> {
        let mut cache = self.cache();
        let _lock = self.lock()?;
        if self.refresh(&mut cache).is_ok() && keep(&cache.machine) {
            return Ok(());
        }
        machine.boot_id.clone_from(&self.boot_id);
        machine.driver_started = (self.clock)();
        cache.machine = machine;
        self.save(&mut cache)?;
        self.path.as_ref().map_or(Ok(()), |path| open_shared(&path.with_extension("log"))?.set_len(0))
    }

    /// Looks at the machine. Its users may include some that have ended.
    pub fn read<T>(&self, look: impl FnOnce(&Machine) -> T) -> io::Result<T> {
        self.look(None, look)
    }

    /// The same, without the ended users of one GPU. That opens a file for each user, which most calls can spare.
    pub fn read_users<T>(&self, slot: u32, look: impl FnOnce(&Machine) -> T) -> io::Result<T> {
        self.look(Some(slot), look)
    }

    fn look<T>(&self, users_of: Option<u32>, look: impl FnOnce(&Machine) -> T) -> io::Result<T> {
        let mut cache = self.cache();
        self.refresh(&mut cache)?;
        cache.machine.users.retain(|user| Some(user.slot) != users_of || self.runs(user));
        if cache.machine.boot_id != self.boot_id {
            drop(cache);
            return self.update(|machine| look(machine));
        }
        Ok(look(&cache.machine))
    }

    /// Changes the machine, and holds the lock for as long as the call takes, which includes the store's own work.
    pub fn update<T>(&self, edit: impl FnOnce(&mut Machine) -> T) -> io::Result<T> {
        let mut cache = self.cache();
        let _lock = self.lock()?;
        self.refresh(&mut cache)?;
        let machine = &mut cache.machine;
        if machine.boot_id != self.boot_id {
            machine.boot_id.clone_from(&self.boot_id);
            machine.reboot();
        }
        machine.users.retain(|user| self.runs(user));
        machine.sessions.retain(|lease| self.is_held(*lease));
        let result = edit(machine);
        let delay = std::mem::take(&mut machine.delay);
        let end = machine.now + delay;
        self.save(&mut cache)?;
        if delay > 0.0 {
            std::thread::sleep(Duration::try_from_secs_f64(end - (self.clock)()).unwrap_or_default());
        }
        Ok(result)
    }

    pub fn log(&self) -> io::Result<Vec<Record>> {
        let Some(path) = &self.path else { return Ok(self.cache().machine.log.clone()) };
        fs::read_to_string(path.with_extension("log"))?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
    }

    /// Takes a lease, which lasts until the file is closed. The kernel sees to that even after a SIGKILL.
    pub fn lease(&self, id: u64) -> io::Result<Option<File>> {
        let Some(path) = self.lease_path(id) else { return Ok(None) };
        let file = open_shared(&path)?;
        file.lock()?;
        Ok(Some(file))
    }

    pub(super) fn end_lease(&self, id: u64) {
        if let Some(path) = self.lease_path(id) {
            // A lease that is left behind is not locked, and so counts as ended.
            let _ = fs::remove_file(path);
        }
    }

    fn lease_path(&self, id: u64) -> Option<PathBuf> {
        Some(self.path.as_ref()?.with_extension("leases").join(id.to_string()))
    }

    fn runs(&self, user: &User) -> bool {
        user.lease.is_none_or(|lease| self.is_held(lease))
    }

    fn is_held(&self, id: u64) -> bool {
        let is_locked = |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        self.lease_path(id).is_none_or(|path| File::open(path).is_ok_and(is_locked))
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock(&self) -> io::Result<Option<File>> {
        let Some(path) = &self.path else { return Ok(None) };
        let leases = path.with_extension("leases");
        if !leases.exists() {
            fs::create_dir_all(&leases)?;
            share(&leases, 0o777)?;
        }
        let file = open_shared(&path.with_extension("lock"))?;
        file.lock()?;
        Ok(Some(file))
    }

    fn refresh(&self, cache: &mut Cache) -> io::Result<()> {
        let now = (self.clock)();
        if let Some(path) = &self.path
            && cache.source.as_ref().map(|(inode, _)| *inode) != Some(fs::metadata(path)?.ino())
        {
            let file = File::open(path)?;
            cache.machine = serde_json::from_str(&io::read_to_string(&file)?)?;
            cache.source = Some((file.metadata()?.ino(), file));
        }
        cache.machine.now = now;
        Ok(())
    }

    fn save(&self, cache: &mut Cache) -> io::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        cache.source = None;
        let new = path.with_extension("new");
        let mut file = open_shared(&new)?;
        if file.metadata()?.len() > 0 {
            file.set_len(0)?;
        }
        file.write_all(&serde_json::to_vec(&cache.machine)?)?;
        fs::rename(new, path)?;
        cache.source = Some((file.metadata()?.ino(), file));
        for mut record in cache.machine.log.drain(..) {
            let mut log = open_shared(&path.with_extension("log"))?;
            record.ended = record.ended.max((self.clock)());
            log.write_all((serde_json::to_string(&record)? + "\n").as_bytes())?;
        }
        Ok(())
    }
}

fn open_shared(path: &Path) -> io::Result<File> {
    let existed = path.exists();
    let file = File::options().read(true).append(true).create(true).open(path)?;
    if !existed {
        share(path, 0o666)?;
    }
    Ok(file)
}

/// Opens a new file to whoever may write its folder, so that root and ordinary users can share a machine.
fn share(path: &Path, widest: u32) -> io::Result<()> {
    let folder = fs::metadata(path.parent().filter(|folder| *folder != "").unwrap_or(Path::new(".")))?;
    fs::set_permissions(path, Permissions::from_mode(folder.mode() & widest))
}
