//! Linux and macOS.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::net::TcpListener;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use memmap2::MmapMut;

/// `len` zeroed bytes, in huge pages where a program can ask for those.
pub fn map_zeros(len: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(len)?;
    #[cfg(target_os = "linux")]
    let _hint = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

/// Fills `out` with the bytes from `start` on. Threads may do so at once.
pub fn read_exact_at(file: &File, start: u64, out: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(out, start)
}

/// Asks the system to start reading some bytes, if it takes such hints.
pub fn will_read(file: &File, start: u64, len: u64) {
    #[cfg(target_vendor = "apple")]
    let _hint = rustix::fs::fcntl_rdadvise(file, start, len);
    #[cfg(not(target_vendor = "apple"))]
    let _hint = rustix::fs::fadvise(file, start, len.try_into().ok(), rustix::fs::Advice::WillNeed);
}

/// Makes `path` lead to the file at `target`, which may be relative to its folder.
pub fn link(target: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

/// Moves a file to `to`, in place of any that is there.
pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)
}

/// A new file for writing, which other users cannot read.
pub fn create_private_file(path: &Path) -> io::Result<File> {
    File::options().mode(0o600).write(true).create_new(true).open(path)
}

/// An empty file for writing, whose unwritten parts will take no room.
pub fn create_sparse_file(path: &Path) -> io::Result<File> {
    File::create(path)
}

/// Makes a folder if it is missing, and closes it to other users. A link in its place is left as it is.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).recursive(true).create(path)?;
    let found = path.symlink_metadata()?;
    if found.is_dir() && found.mode() & 0o077 != 0 {
        fs::set_permissions(path, fs::Permissions::from_mode(found.mode() & 0o700))?;
    }
    Ok(())
}

/// The user's folder for caches.
pub fn user_cache() -> Option<PathBuf> {
    let in_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    crate::cache_at("XDG_CACHE_HOME", in_home)
}

/// The file of this program. On Linux it is the running one even after an upgrade has replaced it.
pub fn open_own_program() -> io::Result<File> {
    File::open("/proc/self/exe").or_else(|_| File::open(std::env::current_exe()?))
}

/// Whether bytes are waiting in a standard input that is a pipe or a file. None of them is taken.
pub fn has_waiting_input() -> bool {
    rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes > 0)
}

/// Readies a terminal on standard output for escape codes, and returns whether it takes them.
pub fn enable_styles() -> bool {
    std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// One word of a command for a POSIX shell.
pub fn quoted(word: &str) -> String {
    if crate::is_plain(word, b"-_./:,+@") {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Lets this many connections wait to be accepted, where that can change once a socket listens.
pub fn set_backlog(listener: &TcpListener, connections: u16) -> io::Result<()> {
    Ok(rustix::net::listen(listener, connections.into())?)
}

/// Waits for Ctrl-C, or for SIGTERM.
#[cfg(feature = "signals")]
pub async fn stop_signal() -> io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut end) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! { _ = interrupt.recv() => Ok(()), _ = end.recv() => Ok(()) }
}
