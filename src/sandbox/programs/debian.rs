//! Unpacking a program from the system's apt sources. It needs no root, and starts no service.

use std::path::{Path, PathBuf};

use super::environment::find_on_path;
use super::install::InstallTarget;
use crate::sandbox::Error;
use crate::sandbox::guard::Process;

/// A script whose arguments are apt-get, the prefix and candidate packages. It unpacks the first package that exists.
/// It fetches its own package lists, since the system's may be empty or stale.
const UNPACK: &str = r#"
set -eu
apt=$1 prefix=$2
shift 2
mkdir -p "$prefix/apt/lists/partial"
cd "$prefix/apt"
get() { "$apt" -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" "$@"; }
get update
for package; do get download "$package" && break; done
dpkg-deb --extract ./*.deb "$prefix"
if [ "$package" = chromium ]; then
  # It needs a font and many libraries, of which apt fetches those that the system lacks.
  mkdir -p archives/partial
  get -o Debug::NoLocking=1 install --yes --download-only --no-install-recommends chromium fonts-dejavu-core
  for file in archives/*.deb; do [ ! -e "$file" ] || dpkg-deb --extract "$file" "$prefix"; done
  echo '<fontconfig><dir>/usr/share/fonts</dir><dir prefix="relative">usr/share/fonts</dir></fontconfig>' \
    >"$prefix/fonts.conf"
  cat >"$prefix/usr/bin/chromium" <<'END'
#!/bin/sh
root=$(cd -P "$(dirname "$0")/../.." && pwd) machine=$(uname -m)-linux-gnu
export LD_LIBRARY_PATH="$root/usr/lib/$machine:$root/usr/lib/$machine/pulseaudio:$root/lib/$machine"
FONTCONFIG_FILE="$root/fonts.conf" exec "$root/usr/lib/chromium/chromium" "$@"
END
fi
cd "$prefix"
rm -r apt
ln -s usr/bin bin
"#;

pub fn find() -> Option<PathBuf> {
    find_on_path(&["apt-get"])
}

pub async fn install(apt: &Path, what: &str, packages: &[&str], target: InstallTarget) -> Result<(), Error> {
    let mut command = Process::command(Path::new("/bin/sh"));
    command.args(["-c", UNPACK, "unpack"]).arg(apt).arg(&target.prefix).args(packages);
    target.run_installer(apt, command, &format!("{what} from apt's sources")).await
}
