//! What every request passes through. It builds the client again when credentials grow old or are
//! refused, so whoever holds `Api::client` gets the new ones without knowing.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture};
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder};

use super::{
    Holds, Rejection,
    credentials::{CredentialSource, FiledToken},
    pace, retry,
    transport::{ConnectionPool, TransportSettings},
};
use crate::support::{Backoff, jittered};

pub(super) struct ApiConnection {
    source: CredentialSource,
    holds: Arc<Holds>,
    state: Mutex<ConnectionState>,
    /// Kept here because a plugin may take longer than any one request waits for it.
    building: tokio::sync::Mutex<Option<BoxFuture<'static, Result<BuiltClient>>>>,
}

/// A client, as one reading of the credentials made it.
pub(super) struct BuiltClient {
    client: Client,
    pub settings: TransportSettings,
    pool: ConnectionPool,
    filed_token: Option<FiledToken>,
    lifetime: Option<Duration>,
}

struct ConnectionState {
    current: Arc<BuiltClient>,
    /// When `current` is too old.
    expiry: Option<Instant>,
    /// It stands until the server takes a request.
    rejection: Option<Rejection>,
    /// `current` itself has been rejected.
    rejected: bool,
    /// Why the last building failed.
    unreadable: Option<String>,
    /// Spaces the buildings, since a plugin asks a server of its own.
    backoff: Backoff,
    not_before: Instant,
}

impl ApiConnection {
    pub async fn open(source: CredentialSource, holds: Arc<Holds>) -> Result<Self> {
        let built = build(source.clone(), None, false).await?;
        let state = ConnectionState {
            expiry: built.expiry(),
            current: Arc::new(built),
            rejection: None,
            rejected: false,
            unreadable: None,
            backoff: retry::backoff(),
            not_before: Instant::now(),
        };
        Ok(Self {
            source,
            holds,
            state: Mutex::new(state),
            building: tokio::sync::Mutex::default(),
        })
    }

    pub fn current(&self) -> Arc<BuiltClient> {
        self.state().current.clone()
    }

    pub fn rejection(&self) -> Option<Rejection> {
        let state = self.state();
        let mut rejection = state.rejection.clone()?;
        if let Some(unreadable) = &state.unreadable {
            rejection.remedy = format!("portway {unreadable}");
        }
        Some(rejection)
    }

    pub fn client(self: &Arc<Self>) -> Client {
        let connection = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let connection = connection.clone();
            async move {
                let is_watch = pace::is_watch(request.uri());
                let response = connection.send(request).await?;
                let is_open = is_watch && response.status().is_success();
                Ok::<_, BoxError>(response.map(|body| match is_open {
                    true => {
                        let frames = pace::fail_if_short(body).map_ok(Frame::data);
                        StreamBody::new(StreamExt::boxed(frames)).boxed_unsync()
                    }
                    false => body.map_err(BoxError::from).boxed_unsync(),
                }))
            }
        });
        Client::new(service, self.current().client.default_namespace())
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let resource = pace::resource(request.uri()).to_owned();
        self.holds.wait(&resource).await;
        let built = self.up_to_date().await;
        let response = built.client.send(request).await.map_err(|error| {
            let peer = format!("the API server of {}", self.source.name());
            let Some(rejection) = Rejection::of_tls(&error, &peer) else {
                return BoxError::from(error);
            };
            self.note_rejection(&built, rejection.clone());
            rejection.into()
        })?;
        self.holds.note(&resource, &response);
        match response.status() {
            StatusCode::UNAUTHORIZED => {
                self.note_rejection(&built, Rejection::unauthorized(&self.source.name()));
            }
            // These may come before the credentials are looked at, or from a balancer.
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {}
            _ => self.note_acceptance(&built),
        }
        Ok(response)
    }

    async fn up_to_date(&self) -> Arc<BuiltClient> {
        let mut building = self.building.lock().await;
        if building.is_none() {
            let (state, now) = (self.state(), Instant::now());
            let is_due = state.rejected || state.expiry.is_some_and(|expiry| expiry <= now);
            if is_due && state.not_before <= now {
                let last = Some(state.current.clone());
                *building = Some(build(self.source.clone(), last, state.rejected).boxed());
            }
        }
        if let Some(future) = building.as_mut() {
            let result = future.await;
            *building = None;
            self.state().take(result);
        }
        self.current()
    }

    fn note_rejection(&self, built: &Arc<BuiltClient>, rejection: Rejection) {
        let mut state = self.state();
        // An answer to an earlier client says nothing about this one.
        if Arc::ptr_eq(built, &state.current) {
            state.rejected = true;
            // By the remedy, since a cause may have the time in it.
            if state.rejection.as_ref().map(|known| &known.remedy) != Some(&rejection.remedy) {
                tracing::warn!("{rejection}");
            }
            state.rejection = Some(rejection);
        }
    }

    fn note_acceptance(&self, built: &Arc<BuiltClient>) {
        let mut state = self.state();
        if Arc::ptr_eq(built, &state.current) && state.rejection.take().is_some() {
            tracing::info!("the API server takes portway's requests again");
            state.rejected = false;
            state.backoff.reset();
        }
    }

    fn state(&self) -> MutexGuard<'_, ConnectionState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ConnectionState {
    fn take(&mut self, result: Result<BuiltClient>) {
        match result {
            Ok(built) => {
                if self.rejection.is_none() {
                    self.backoff.reset();
                }
                (self.expiry, self.current) = (built.expiry(), Arc::new(built));
                (self.rejected, self.unreadable) = (false, None);
            }
            Err(error) => {
                let error = format!("{error:#}");
                if self.unreadable.as_ref() != Some(&error) {
                    tracing::warn!("keeping the last credentials: {error}");
                }
                self.unreadable = Some(error);
            }
        }
        self.not_before = Instant::now() + jittered(self.backoff.advance());
    }
}

impl BuiltClient {
    fn expiry(&self) -> Option<Instant> {
        Instant::now().checked_add(self.lifetime?)
    }
}

/// Open connections are kept, unless they were `rejected` or their settings have changed.
async fn build(
    source: CredentialSource,
    last: Option<Arc<BuiltClient>>,
    rejected: bool,
) -> Result<BuiltClient> {
    let built = async {
        let filed_token = last.as_ref().and_then(|last| last.filed_token.clone());
        let credentials = source.read(filed_token).await?;
        let settings = credentials.transport;
        if let Some(last) = &last {
            // The engine keeps Services off the addresses that it was told at the start.
            ensure!(
                settings.server == last.settings.server
                    && settings.proxy_address() == last.settings.proxy_address(),
                "its server or proxy-url is no longer the one that portway started with; restart \
                 portway to connect to {}",
                settings.server
            );
        }
        let kept = last.filter(|last| !rejected && last.settings == settings);
        let mut config = Config::new(settings.server.clone());
        config.auth_info = credentials.user;
        config.headers.push((header::USER_AGENT, user_agent()?));
        (config.headers).extend(
            credentials
                .bearer
                .map(|bearer| (header::AUTHORIZATION, bearer)),
        );
        // It may read the system's authorities, or run an auth-provider's command.
        let assemble = move || {
            let pool = kept.map_or_else(|| settings.pool(), |last| Ok(last.pool.clone()))?;
            let service = ServiceBuilder::new()
                .layer(config.base_uri_layer())
                .option_layer(config.auth_layer()?)
                .layer(config.extra_headers_layer()?)
                .service(pool.clone());
            let namespace = credentials.namespace.unwrap_or(config.default_namespace);
            anyhow::Ok(BuiltClient {
                client: Client::new(service, namespace),
                settings,
                pool,
                filed_token: credentials.filed_token,
                lifetime: credentials.lifetime,
            })
        };
        tokio::task::spawn_blocking(assemble).await?
    };
    (built.await).with_context(|| format!("cannot use {}", source.name()))
}

/// In client-go's form, which audit logs and their tools expect.
fn user_agent() -> Result<HeaderValue> {
    use std::env::consts::{ARCH, OS};
    let version = env!("CARGO_PKG_VERSION");
    Ok(format!("portway/v{version} ({OS}/{ARCH})").try_into()?)
}
