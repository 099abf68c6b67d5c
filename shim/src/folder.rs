//! Watches the device-plugins folder, which need not exist yet and may be made anew.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use crate::node::Node;
use crate::paths::CHECKPOINT;

/// No event tells of a file system that is mounted over the folder.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot watch {folder:?} (if a limit was hit, raise fs.inotify.max_user_instances or max_user_watches)"
)]
pub struct WatchError {
    folder: PathBuf,
    source: io::Error,
}

pub(crate) struct Watcher {
    folder: PathBuf,
    inotify: Inotify,
    /// The same descriptor, to wait on: `AsyncFd` takes `unsafe` to make.
    readiness: pipe::Receiver,
    watch: Option<WatchDescriptor>,
}

impl Watcher {
    pub(crate) fn new(folder: &Path) -> Result<Self, WatchError> {
        let start = || {
            let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
            let readiness = pipe::Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?)?;
            let mut watcher = Self { folder: std::path::absolute(folder)?, inotify, readiness, watch: None };
            watcher.aim()?;
            Ok(watcher)
        };
        start().map_err(|source| WatchError { folder: folder.to_owned(), source })
    }

    /// Watches the folder or else its nearest ancestor. True if that is another than before.
    fn aim(&mut self) -> io::Result<bool> {
        let inotify = &self.inotify;
        let flags = Flags::IN_CREATE | Flags::IN_DELETE | Flags::IN_MOVE | Flags::IN_CLOSE_WRITE;
        let flags = flags | Flags::IN_DELETE_SELF | Flags::IN_MOVE_SELF;
        let mut moved = false;
        // Until it holds still: a child may have been made just before its parent was watched.
        loop {
            let mut tries = self.folder.ancestors().map(|folder| inotify.add_watch(folder, flags));
            let watch = tries.find(|tried| *tried != Err(Errno::ENOENT)).unwrap_or(Err(Errno::ENOENT))?;
            match self.watch.replace(watch) {
                Some(old) if old == watch => return Ok(moved),
                // The kernel has dropped it already if its folder is gone.
                Some(old) => _ = inotify.rm_watch(old),
                None => {}
            }
            moved = true;
        }
    }

    async fn next(&self) -> io::Result<Vec<InotifyEvent>> {
        loop {
            self.readiness.readable().await?;
            match self.readiness.try_io(|| Ok(self.inotify.read_events()?)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                events => return events,
            }
        }
    }

    async fn step(&mut self, node: &Node) -> io::Result<()> {
        let events = timeout(RECHECK, self.next()).await.unwrap_or(Ok(Vec::new()))?;
        let names = || events.iter().filter_map(|event| event.name.as_deref().map(Path::new));
        let unsure = self.aim()? || events.iter().any(|event| event.mask.contains(Flags::IN_Q_OVERFLOW));
        if unsure || names().any(|name| name.extension() == Some(OsStr::new("sock"))) {
            node.sockets.send_replace(());
            node.report_due.notify_one();
        }
        if unsure || names().any(|name| name == Path::new(CHECKPOINT)) {
            node.checkpoint.refresh();
            node.report_due.notify_one();
        }
        Ok(())
    }

    pub(crate) async fn run(mut self, node: &Node) -> WatchError {
        loop {
            if let Err(source) = self.step(node).await {
                return WatchError { folder: self.folder, source };
            }
        }
    }
}
