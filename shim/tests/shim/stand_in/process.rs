use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio_stream::wrappers::UnixListenerStream;

/// Tasks on a runtime of their own, so that dropping it cuts their connections as a kill would.
pub(crate) struct Process(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Process {
    /// Returns once `start`, which spawns the tasks, has run.
    pub(crate) fn spawn(start: impl FnOnce()) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let entered = runtime.enter();
        start();
        drop(entered);
        let (stop, stopped) = oneshot::channel();
        Self(Some((stop, std::thread::spawn(move || _ = runtime.block_on(stopped)))))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let (stop, thread) = self.0.take().unwrap();
        drop(stop);
        thread.join().unwrap();
    }
}

pub(crate) fn listen(socket: &Path) -> UnixListenerStream {
    let _ = std::fs::remove_file(socket);
    UnixListenerStream::new(tokio::net::UnixListener::bind(socket).unwrap())
}

/// Waits for a condition. The limit only turns a hang into a failure.
pub(crate) async fn until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    for _ in 0..6000 {
        if let Some(found) = probe() {
            return found;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("it never happened that {what}");
}
