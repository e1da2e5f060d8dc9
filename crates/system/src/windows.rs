//! Windows.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::net::TcpListener;
use std::os::windows::fs::FileExt;
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::thread::sleep;
use std::time::Duration;

use memmap2::MmapMut;
use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};
use windows_sys::Win32::System::Console::{
    ENABLE_VIRTUAL_TERMINAL_PROCESSING, GetConsoleMode, SetConsoleMode,
};
use windows_sys::Win32::System::IO::DeviceIoControl;
use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;
use windows_sys::Win32::System::Pipes::PeekNamedPipe;

/// `len` zeroed bytes. Large pages would take a privilege that users lack.
pub fn map_zeros(len: usize) -> io::Result<MmapMut> {
    MmapMut::map_anon(len)
}

/// Fills `out` with the bytes from `start` on. Threads may do so at once.
pub fn read_exact_at(file: &File, start: u64, out: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < out.len() {
        match file.seek_read(&mut out[filled..], start + filled as u64)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}

/// Does nothing: there is no such hint for a file that is not mapped.
pub fn will_read(_file: &File, _start: u64, _len: u64) {}

/// Makes `path` lead to the file at `target`, which may be relative to its folder. The link is a hard one,
/// since a symbolic one takes a privilege.
pub fn link(target: &Path, path: &Path) -> io::Result<()> {
    fs::hard_link(path.with_file_name("").join(target), path)
}

/// Moves a file to `to`, in place of any that is there. That is refused while a reader or a virus scanner has
/// either open, so it tries for two seconds.
pub fn replace(from: &Path, to: &Path) -> io::Result<()> {
    let is_busy =
        |code: i32| [ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION].contains(&(code as u32));
    for _ in 0..100 {
        match fs::rename(from, to) {
            Err(error) if error.raw_os_error().is_some_and(is_busy) => {
                sleep(Duration::from_millis(20))
            }
            done => return done,
        }
    }
    fs::rename(from, to)
}

/// A new file for writing. It has its folder's permissions, which in a user's profile keep others out.
pub fn create_private_file(path: &Path) -> io::Result<File> {
    File::create_new(path)
}

/// An empty file for writing, whose unwritten parts will take no room if the disk allows that.
pub fn create_sparse_file(path: &Path) -> io::Result<File> {
    let (file, mut returned) = (File::create(path)?, 0);
    // SAFETY: the handle is open, this request needs no buffers, and only `returned` is written.
    let _hint = unsafe {
        DeviceIoControl(
            file.as_raw_handle(),
            FSCTL_SET_SPARSE,
            null_mut(),
            0,
            null_mut(),
            0,
            &mut returned,
            null_mut(),
        )
    };
    Ok(file)
}

/// Makes a folder if it is missing. It has its parent's permissions, likewise.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)
}

/// The user's folder for caches.
pub fn user_cache() -> Option<PathBuf> {
    crate::cache_at("LOCALAPPDATA", r"AppData\Local")
}

/// The file of this program.
pub fn open_own_program() -> io::Result<File> {
    File::open(std::env::current_exe()?)
}

/// Whether bytes are waiting in a standard input that is a pipe or a file. None of them is taken.
pub fn has_waiting_input() -> bool {
    let (input, mut bytes) = (io::stdin(), 0);
    // SAFETY: the call refuses a handle that is no pipe, and with no buffer it writes only `bytes`.
    if unsafe {
        PeekNamedPipe(input.as_raw_handle(), null_mut(), 0, null_mut(), &mut bytes, null_mut())
    } != 0
    {
        return bytes > 0;
    }
    let file = input.as_handle().try_clone_to_owned().map(File::from);
    file.and_then(|mut file| Ok(file.stream_position()? < file.metadata()?.len())).unwrap_or(false)
}

/// Readies a terminal on standard output for escape codes, and returns whether it takes them. Text needs
/// no such step: the standard library reads and writes a console in UTF-16, whatever its code page.
pub fn enable_styles() -> bool {
    let (output, mut mode) = (io::stdout().as_raw_handle(), 0);
    // SAFETY: both calls refuse a handle that is no console, and only `mode` is written.
    unsafe {
        GetConsoleMode(output, &mut mode) != 0
            && SetConsoleMode(output, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != 0
    }
}

/// One word of a command for PowerShell, to which a curly quote is a quote too.
pub fn quoted(word: &str) -> String {
    if crate::is_plain(word, br"-_./:+\") {
        return word.to_owned();
    }
    let doubled = |own| std::iter::repeat_n(own, 1 + usize::from("'‘’‚‛".contains(own)));
    format!("'{}'", String::from_iter(word.chars().flat_map(doubled)))
}

/// Does nothing: once a socket listens, its backlog is fixed.
pub fn set_backlog(_listener: &TcpListener, _connections: u16) -> io::Result<()> {
    Ok(())
}

/// Waits for Ctrl-C or Ctrl-Break, or for the console to close or the system to shut down.
#[cfg(feature = "signals")]
pub async fn stop_signal() -> io::Result<()> {
    use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};
    let mut all = (ctrl_c()?, ctrl_break()?, ctrl_close()?, ctrl_shutdown()?);
    tokio::select! { _ = all.0.recv() => (), _ = all.1.recv() => (), _ = all.2.recv() => (), _ = all.3.recv() => () }
    Ok(())
}
