//! Lists and moves the files under a folder, without following any link.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::is_work_in_progress;

/// Everything under `folder` except work in progress. A folder comes before its entries.
pub(super) fn walk(folder: &Path) -> impl Iterator<Item = io::Result<(PathBuf, DirEntry)>> {
    WalkDir::new(folder)
        .min_depth(1)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|entry| !is_work_in_progress(entry.file_name()))
        .map(move |entry| {
            let entry = entry?;
            let relative = entry.path().strip_prefix(folder);
            Ok((relative.map_err(io::Error::other)?.to_owned(), entry))
        })
}

/// The relative path of everything under `folder` that is not itself a folder.
pub(super) fn files_under(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for found in walk(folder) {
        let (relative, entry) = found?;
        if !entry.file_type().is_dir() {
            files.push(relative);
        }
    }
    Ok(files)
}

/// Unlike [`Path::exists`], this also sees a link whose target is missing.
pub(super) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The file or link that stands where `folder/relative` needs one of its parent folders, if any.
pub(super) fn blocked_parent(folder: &Path, relative: &Path) -> Option<PathBuf> {
    relative
        .ancestors()
        .skip(1)
        .filter(|parent| !parent.as_os_str().is_empty())
        .map(|parent| folder.join(parent))
        .find(|parent| parent.symlink_metadata().is_ok_and(|found| !found.is_dir()))
}

/// Whether `folder/relative` is reached without leaving `folder`, by `..` or through a link.
pub(super) fn stays_inside(folder: &Path, relative: &Path) -> bool {
    let mut parts = relative.components();
    parts.all(|part| matches!(part, Component::Normal(_)))
        && blocked_parent(folder, relative).is_none()
}

/// Renames `from`, and creates the folders above `to` for that.
pub(super) fn move_to(from: &Path, to: &Path) -> io::Result<()> {
    create_parent(to)?;
    fs::rename(from, to)
}

/// Gives the file at `from` the second name `to`, and creates the folders above `to` for that.
pub(super) fn link_to(from: &Path, to: &Path) -> io::Result<()> {
    create_parent(to)?;
    fs::hard_link(from, to)
}

fn create_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) if !parent.is_dir() => fs::create_dir_all(parent),
        _ => Ok(()),
    }
}
