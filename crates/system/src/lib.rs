//! What differs between Linux, macOS and Windows. `unix.rs` and `windows.rs` have the same functions.
//!
//! ```
#![doc = include_str!("../examples/describe.rs")]
//! ```

mod cores;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod native;

pub use cores::performance_cores;
pub use native::*;

/// The user's folder for caches: the one that `variable` names, or else `in_home`.
fn cache_at(variable: &str, in_home: &str) -> Option<std::path::PathBuf> {
    let named = std::env::var_os(variable).map(Into::into);
    let usual = std::env::home_dir().map(|home| home.join(in_home));
    [named, usual].into_iter().flatten().find(|folder| folder.is_absolute())
}

/// Whether no shell would change a word that has only letters, digits and these `marks`.
fn is_plain(word: &str, marks: &[u8]) -> bool {
    !word.is_empty() && word.bytes().all(|own| own.is_ascii_alphanumeric() || marks.contains(&own))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::{ErrorKind, Write};

    use super::*;

    #[test]
    fn a_private_file_is_read_by_position_through_a_link() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("größe").join("own");
        create_private_folder(&folder).unwrap();
        create_private_file(&folder.join("file")).unwrap().write_all(b"abcdef").unwrap();
        link("../größe/own/file".as_ref(), &root.path().join("größe").join("link")).unwrap();

        let (file, mut read) = (File::open(root.path().join("größe/link")).unwrap(), [0; 3]);
        will_read(&file, 2, 3);
        read_exact_at(&file, 2, &mut read).unwrap();
        assert_eq!(&read, b"cde");
        assert_eq!(
            read_exact_at(&file, 4, &mut read).unwrap_err().kind(),
            ErrorKind::UnexpectedEof
        );
        assert!(create_private_file(&folder.join("file")).is_err(), "it replaces nothing");
        assert_eq!(fs::read(folder.join("file")).unwrap(), b"abcdef");
    }

    #[test]
    fn a_word_is_quoted_for_the_systems_shell() {
        let [path, apostrophe] = if cfg!(windows) {
            [r"C:\a.gguf", "'it''s $5'"]
        } else {
            [r"'C:\a.gguf'", r"'it'\''s $5'"]
        };
        assert_eq!(
            ["a/b:Q4", "", r"C:\a.gguf", "it's $5"].map(quoted),
            ["a/b:Q4", "''", path, apostrophe]
        );
    }
}
