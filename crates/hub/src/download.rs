//! Fetching a whole file into the cache.

use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use crate::cache::{Snapshot, make_folder_for};
use crate::checksum::Checksum;
use crate::error::{Result, on_disk};
use crate::remote::{Remote, RemoteFile};
use crate::{Event, Hub, HubError};

impl Hub {
    /// Does nothing if the file is cached, and fetches no contents that another commit has brought.
    pub(crate) fn download(&self, snapshot: &Snapshot, name: &str) -> Result<()> {
        if snapshot.has(name) {
            return Ok(());
        }
        let remote = self.remote(name)?;
        let file = remote.find(snapshot, name)?;
        let (blob, _lock) = (snapshot.blob(&file.etag), self.lock(snapshot, &file)?);
        if !blob.metadata().is_ok_and(|blob| blob.len() == file.size) {
            let partial = snapshot.blob(&format!("{}.incomplete", file.etag));
            make_folder_for(&partial)?;
            let was_begun = partial.exists();
            match self.complete(remote, &file, &partial) {
                // The fault may lie in what was there before, which is gone now.
                Err(HubError::Checksum { .. }) if was_begun => {
                    self.complete(remote, &file, &partial)?
                }
                result => result?,
            }
            blockdraft_system::replace(&partial, &blob).map_err(on_disk(&blob))?;
        }
        snapshot.add(name, &file.etag)
    }

    fn lock(&self, snapshot: &Snapshot, file: &RemoteFile<'_>) -> Result<File> {
        let path = snapshot.lock(&file.etag);
        make_folder_for(&path)?;
        let lock = File::create(&path).map_err(on_disk(&path))?;
        // A file system without locks still gets the checksum.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            (self.report)(Event::Waiting { file: file.name });
            lock.lock().map_err(on_disk(&path))?;
        }
        Ok(lock)
    }

    /// Appends what `partial` lacks, and deletes it if the whole is not the hub's file.
    fn complete(&self, remote: &Remote, file: &RemoteFile<'_>, partial: &Path) -> Result<()> {
        let failed = on_disk(partial);
        // Writes follow the reading below. On Windows a file that is open for appending cannot be emptied.
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).open(partial);
        let mut output = opened.map_err(&failed)?;
        let mut done = output.metadata().map_err(&failed)?.len();
        if done > file.size {
            output.set_len(0).map_err(&failed)?;
            done = 0;
        }
        (self.report)(Event::Started { file: file.name, done, total: file.size });
        let mut checksum = Checksum::new(&file.etag, file.size);
        let result = add_contents(&output, &mut checksum).map_err(&failed).and_then(|()| {
            remote.read_from(file, done, |bytes| {
                output.write_all(bytes).map_err(&failed)?;
                checksum.update(bytes);
                done += bytes.len() as u64;
                (self.report)(Event::Advanced { done });
                Ok(())
            })
        });
        (self.report)(Event::Ended);
        result?;
        let Some(found) = checksum.mismatch() else {
            // Else a loss of power could leave the name without the contents.
            return output.sync_data().map_err(&failed);
        };
        drop(output);
        fs::remove_file(partial).map_err(&failed)?;
        Err(HubError::Checksum { file: file.name.to_owned(), found, needed: file.etag.clone() })
    }
}

fn add_contents(file: &File, checksum: &mut Checksum<'_>) -> std::io::Result<()> {
    let mut reader = BufReader::with_capacity(1 << 20, file);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        checksum.update(bytes);
        let read = bytes.len();
        reader.consume(read);
    }
    Ok(())
}
