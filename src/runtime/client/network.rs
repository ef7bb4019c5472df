//! A client's pooled connections, and its limit on requests.
//!
//! A firewall or a load balancer that forgets one connection has usually forgotten all. So the whole pool is replaced
//! as soon as one request misses its deadline. Trying each connection would cost a deadline each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kube::client::{Body, ClientBuilder, DynBody};
use parking_lot::Mutex;
use prometheus::HistogramVec;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tower::timeout::error::Elapsed;
use tower::util::BoxService;
use tower::{BoxError, ServiceBuilder};

use super::layers::{Bounded, Measured};
use super::{ApiError, Limits, throttling};
use crate::runtime::tls;

/// A little more than etcd's default limit on one object.
const MAX_OBJECT_BYTES: usize = 1600 * 1024;

/// How many requests and watches one pool carries. Over HTTP/2 a pool is one connection, on which a server need allow no
/// more than 100. Any further request would wait inside the client, and could be sent after a stop.
const MAX_STREAMS_PER_POOL: usize = 90;

/// The connection, TLS and login beneath a client.
pub type HttpStack = ClientBuilder<BoxService<http::Request<Body>, http::Response<Box<DynBody>>, BoxError>>;

/// The pools of several clients of one server, which are replaced together.
#[derive(Clone, Default)]
pub struct PoolGroup(Arc<Mutex<CancellationToken>>);

impl PoolGroup {
    fn current(&self) -> CancellationToken {
        let mut current = self.0.lock();
        if current.is_cancelled() {
            *current = CancellationToken::new();
        }
        current.clone()
    }
}

#[derive(Clone)]
pub struct Network {
    new_pool: Arc<dyn Fn() -> kube::Result<kube::Client> + Send + Sync>,
    pools: Arc<Mutex<Pools>>,
    group: PoolGroup,
    permits: Arc<Semaphore>,
    /// Whether the last reply came over HTTP/2.
    speaks_http2: Arc<AtomicBool>,
}

/// Each request and each watch holds a clone of its pool, so the clones count them.
pub type Pool = Arc<kube::Client>;

struct Pools {
    /// There is more than one only while the first is full.
    all: Vec<Pool>,
    /// Once this is cancelled, they are all replaced.
    token: CancellationToken,
}

impl Network {
    pub fn new(
        stack: impl Fn() -> kube::Result<HttpStack> + Send + Sync + 'static,
        limits: Limits,
        durations: HistogramVec,
    ) -> Result<Self, ApiError> {
        tls::install_provider();
        let max_bytes = limits.page_size as usize * MAX_OBJECT_BYTES;
        let speaks_http2 = Arc::<AtomicBool>::default();
        let is_http2 = speaks_http2.clone();
        let new_pool = move || -> kube::Result<kube::Client> {
            let is_http2 = is_http2.clone();
            let layers = ServiceBuilder::new()
                .and_then(throttling::reject_throttled)
                .layer_fn(|inner| Measured { inner, durations: durations.clone() })
                .timeout(limits.deadline)
                .layer_fn(move |inner| Bounded { inner, max_bytes })
                .map_response(move |reply: http::Response<Box<DynBody>>| {
                    is_http2.store(reply.version() == http::Version::HTTP_2, Ordering::Relaxed);
                    reply
                });
            Ok(stack()?.with_layer(&layers).build())
        };
        let group = PoolGroup::default();
        let pools = Arc::new(Mutex::new(Pools { all: vec![Arc::new(new_pool()?)], token: group.current() }));
        let permits = Arc::new(Semaphore::new(limits.concurrency));
        Ok(Self { new_pool: Arc::new(new_pool), pools, group, permits, speaks_http2 })
    }

    pub fn in_pool_group(self, group: &PoolGroup) -> Self {
        self.pools.lock().token = group.current();
        Self { group: group.clone(), ..self }
    }

    pub fn speaks_http2(&self) -> bool {
        self.speaks_http2.load(Ordering::Relaxed)
    }

    pub fn with_own_limit(self, concurrency: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new(concurrency)), ..self }
    }

    pub fn pool_token(&self) -> CancellationToken {
        self.group.current()
    }

    /// Chooses the pool only once the request has its permit, so that a request which has waited gets the newest.
    pub async fn call<T, F: Future<Output = kube::Result<T>>>(
        &self,
        request: impl FnOnce(Pool) -> F,
    ) -> Result<T, ApiError> {
        let _permit = self.permits.acquire().await;
        let (pool, pool_token) = self.pool()?;
        let result = request(pool).await;
        if matches!(&result, Err(kube::Error::Service(error)) if error.is::<Elapsed>()) {
            pool_token.cancel();
        }
        Ok(result?)
    }

    /// Requests under way on the old pool go on, since the server may only be slow.
    fn pool(&self) -> kube::Result<(Pool, CancellationToken)> {
        let mut pools = self.pools.lock();
        if pools.token.is_cancelled() {
            *pools = Pools { all: Vec::new(), token: self.group.current() };
        }
        let with_room = pools.all.iter().find(|pool| Arc::strong_count(pool) <= MAX_STREAMS_PER_POOL).cloned();
        let pool = match with_room {
            Some(pool) => pool,
            None => pools.all.push_mut(Arc::new((self.new_pool)()?)).clone(),
        };
        pools.all.retain(|pool| Arc::strong_count(pool) > 1);
        Ok((pool, pools.token.clone()))
    }
}
