//! Reading a container's log, which is not JSON and need not be text.

use futures::AsyncReadExt;
use kube::api::LogParams;

use super::{ApiError, Collection, Transport};

impl Collection {
    /// Reads the log of a pod in this collection. Returns at most `params.limit_bytes`, even if the server sends more.
    pub async fn log(&self, pod: &str, params: &LogParams) -> Result<Vec<u8>, ApiError> {
        let request = self.requests.logs(pod, params)?;
        let stream = match self.client.transport_for(&request).await? {
            Transport::Network(network) => {
                network.call(|kube| async move { kube.request_stream(request).await }).await?
            }
            #[cfg(test)]
            Transport::Memory(exchange) => {
                return exchange(request).await.map(String::into_bytes);
            }
        };
        let mut limited = std::pin::pin!(stream.take(params.limit_bytes.map_or(u64::MAX, i64::unsigned_abs)));
        let mut bytes = Vec::new();
        limited.read_to_end(&mut bytes).await.map_err(|error| ApiError::unanswered(&error))?;
        Ok(bytes)
    }
}
