//! A local copy of some of the API server's objects, which knows whether it is up to date.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::Debug;
use std::time::Duration;

use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_stream::StreamExt;

use super::{Cluster, Error, REQUEST_TIMEOUT, request};

const PAGE: u32 = 500;
/// The server ends each watch after this long. One that it does not end has lost its connection.
const WATCH_SECONDS: u32 = 60;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct View<T> {
    /// By UID. While there is a problem, as last seen.
    pub items: BTreeMap<String, T>,
    pub problem: Option<String>,
}

pub(crate) struct Mirror<T> {
    pub view: watch::Sender<View<T>>,
    doubted: Notify,
}

impl<T: PartialEq> Mirror<T> {
    pub(crate) fn new() -> Self {
        let problem = Some("pcie-dra has not reached the API server yet".to_owned());
        Self { view: watch::Sender::new(View { items: BTreeMap::new(), problem }), doubted: Notify::new() }
    }

    /// Has it read everything anew, now.
    pub(crate) fn doubt(&self) {
        self.doubted.notify_one();
    }

    /// Keeps what `keep` makes of each object that the field selector matches.
    pub(super) async fn follow<K>(
        &self,
        cluster: &Cluster,
        fields: Option<String>,
        keep: impl Fn(K) -> Option<T>,
    ) -> Infallible
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let began = Instant::now();
            let error = tokio::select! {
                Err(error) = self.list_and_watch(cluster, fields.as_deref(), &keep) => error,
                () = self.doubted.notified() => continue,
            };
            cluster.disconnect();
            let problem = format!("cannot watch {}: {error}", K::plural(&()));
            self.view.send_if_modified(|view| {
                let news = view.problem.as_ref() != Some(&problem);
                if news {
                    tracing::warn!("{problem}");
                }
                view.problem = Some(problem);
                news
            });
            let lasted = began.elapsed() > Duration::from_secs(WATCH_SECONDS.into());
            pause = if lasted { SHORTEST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
            tokio::select! { () = sleep(pause) => {}, () = self.doubted.notified() => {} }
        }
    }

    async fn list_and_watch<K>(
        &self,
        cluster: &Cluster,
        fields: Option<&str>,
        keep: impl Fn(K) -> Option<T>,
    ) -> Result<Infallible, Error>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let api = Api::<K>::all(cluster.client().await?);
        let field_selector = fields.map(str::to_owned);
        let mut list =
            ListParams { field_selector: field_selector.clone(), limit: Some(PAGE), ..ListParams::default() };
        let mut items = BTreeMap::new();
        let mut version = loop {
            let page = request(api.list(&list)).await?;
            items.extend(page.items.into_iter().filter_map(|object| Some((object.uid()?, keep(object)?))));
            list.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if list.continue_token.is_none() {
                break page.metadata.resource_version.unwrap_or_default();
            }
        };

        let mut listed = Some(items);
        let watch = WatchParams { field_selector, timeout: Some(WATCH_SECONDS), ..WatchParams::default() };
        loop {
            let began = Instant::now();
            let mut events = std::pin::pin!(request(api.watch(&watch, &version)).await?);
            if let Some(items) = listed.take() {
                tracing::info!("watching {}", K::plural(&()));
                self.view.send_replace(View { items, problem: None });
            }
            let deadline = began + Duration::from_secs(WATCH_SECONDS.into()) + REQUEST_TIMEOUT;
            let silent = |_| Error::Unreachable("the watch has gone silent".to_owned());
            while let Some(event) = timeout_at(deadline, events.next()).await.map_err(silent)? {
                version = self.apply(event?, &keep)?;
            }
            // A server that ends every watch at once must not be asked in a tight loop.
            tokio::time::sleep_until(began + SHORTEST_PAUSE).await;
        }
    }

    /// Returns the version that the copy has reached.
    fn apply<K: Resource>(
        &self,
        event: WatchEvent<K>,
        keep: impl Fn(K) -> Option<T>,
    ) -> Result<String, Error> {
        let (object, exists) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
            WatchEvent::Deleted(object) => (object, false),
            WatchEvent::Bookmark(bookmark) => return Ok(bookmark.metadata.resource_version),
            WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
        };
        let (uid, version) =
            (object.uid().unwrap_or_default(), object.resource_version().unwrap_or_default());
        self.view.send_if_modified(|view| match keep(object).filter(|_| exists) {
            Some(item) if view.items.get(&uid) == Some(&item) => false,
            Some(item) => {
                view.items.insert(uid, item);
                true
            }
            None => view.items.remove(&uid).is_some(),
        });
        Ok(version)
    }
}
