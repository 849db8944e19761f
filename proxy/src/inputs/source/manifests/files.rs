//! Finding and reading manifest files.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use super::Error;

pub const MAX_FILE_BYTES: usize = 64 << 20;

/// The path itself, or a folder's manifests by name. Hidden files are left out, and with them
/// editors' lock files and the inner folders of a mounted ConfigMap.
pub fn list(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        let named = [".yaml", ".yml", ".json"]
            .iter()
            .any(|end| name.ends_with(end));
        // One that cannot be looked at is not known to be gone.
        let is_file = || match fs::metadata(entry.path()) {
            Ok(metadata) => metadata.is_file(),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        };
        if named && !name.starts_with('.') && is_file() {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

pub fn read(path: &Path) -> Result<Vec<u8>, Error> {
    read_bounded(
        path,
        File::open(path).map_err(|error| Error::new(path, None, error))?,
    )
}

pub fn read_bounded(path: &Path, source: impl Read) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let read = source
        .take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes);
    if read.map_err(|error| Error::new(path, None, error))? > MAX_FILE_BYTES {
        let cause = format!(
            "larger than {} MiB; split it into several files",
            MAX_FILE_BYTES >> 20
        );
        return Err(Error::new(path, None, cause));
    }
    Ok(bytes)
}
