//! Hears the kernel announce the NVIDIA module, and its removal, so that a reload is noticed with no polling.

use std::io;

use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UnixDatagram;

const KERNEL_GROUP: u32 = 1;
const MODULE_LOADED: &[u8] = b"add@/module/nvidia\0";
const MODULE_REMOVED: &[u8] = b"remove@/module/nvidia\0";

/// What the kernel has done to the module.
pub enum ModuleEvent {
    Loaded,
    Removed,
}

/// A netlink socket. tokio has no type for one, and receiving is the same on any datagram socket.
pub struct ModuleEvents(UnixDatagram);

impl ModuleEvents {
    pub fn listen() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
        UnixDatagram::from_std(socket.into()).map(Self)
    }

    /// Returns when the module has been loaded or removed. Sending to this group takes `CAP_NET_ADMIN`, so an
    /// ordinary user cannot fake the event.
    pub async fn next(&self) -> io::Result<ModuleEvent> {
        let mut head = [0; MODULE_REMOVED.len()];
        loop {
            match self.0.recv(&mut head).await {
                Ok(length) if head[..length].starts_with(MODULE_LOADED) => return Ok(ModuleEvent::Loaded),
                Ok(length) if head[..length].starts_with(MODULE_REMOVED) => return Ok(ModuleEvent::Removed),
                // A burst of other devices' events overflowed the queue. The socket still works.
                Err(error) if error.raw_os_error() != Some(rustix::io::Errno::NOBUFS.raw_os_error()) => {
                    return Err(error);
                }
                _ => {}
            }
        }
    }
}
