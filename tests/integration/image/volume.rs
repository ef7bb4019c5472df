//! A folder of files that the kubelet keeps up to date: a ConfigMap, a Secret or a ServiceAccount's token.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::PathBuf;

pub struct File {
    pub name: String,
    pub contents: Vec<u8>,
    pub mode: u32,
    pub owner: Option<u32>,
}

pub struct Volume {
    pub folder: PathBuf,
    /// The pod's `fsGroup`, which may read every file.
    pub group: Option<u32>,
}

impl Volume {
    /// Replaces all files at once. As with the kubelet, each name is a link through `..data`, which is a link to the
    /// latest version, so a program that keeps a file open or resolves its path once never sees the change.
    pub fn write(&self, files: &[File]) {
        let [data, next] = ["..data", "..data_tmp"].map(|name| self.folder.join(name));
        let (previous, version) = (fs::read_link(&data), format!("..{}", jiff::Timestamp::now().as_nanosecond()));
        fs::create_dir_all(self.folder.join(&version)).unwrap();
        for file in files {
            let path = self.folder.join(&version).join(&file.name);
            fs::write(&path, &file.contents).unwrap();
            chown(&path, file.owner, self.group).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(file.mode | self.group.map_or(0, |_| 0o440))).unwrap();
        }
        symlink(version, &next).unwrap();
        fs::rename(next, data).unwrap();
        for File { name, .. } in files.iter().filter(|file| !self.folder.join(&file.name).is_symlink()) {
            symlink(format!("..data/{name}"), self.folder.join(name)).unwrap();
        }
        if let Ok(previous) = previous {
            fs::remove_dir_all(self.folder.join(previous)).unwrap();
        }
    }
}
