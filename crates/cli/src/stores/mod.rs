//! Where files are read from and written to: the local disk, and S3.

mod local;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::object_store::{
    DefaultObjectStoreRegistry, ObjectStoreRegistry, ObjectStoreUrl,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{ObjectStore, RetryConfig};
use url::Url;

use self::local::LocalStore;

/// The client's own ten retries would take a minute to report a wrong endpoint.
const MAX_RETRIES: usize = 4;

/// Creates a bucket's client on first use, configured by the `AWS_*` environment variables.
#[derive(Debug)]
struct StoreRegistry(DefaultObjectStoreRegistry);

/// Returns a runtime builder with object stores for the local file system and S3.
pub fn create_runtime_builder() -> RuntimeEnvBuilder {
    let registry = DefaultObjectStoreRegistry::new();
    registry.register_store(
        ObjectStoreUrl::local_filesystem().as_ref(),
        Arc::new(LocalStore::default()),
    );
    RuntimeEnvBuilder::new().with_object_store_registry(Arc::new(StoreRegistry(registry)))
}

impl ObjectStoreRegistry for StoreRegistry {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.0.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        if matches!(url.scheme(), "s3" | "s3a") && self.0.get_store(url).is_err() {
            let retry = RetryConfig { max_retries: MAX_RETRIES, ..RetryConfig::default() };
            let mut builder = AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry);
            let endpoint = builder.get_config_value(&AmazonS3ConfigKey::Endpoint);
            if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
                builder = builder.with_allow_http(true);
            }
            self.0.register_store(url, Arc::new(builder.build()?));
        }
        self.0.get_store(url)
    }
}
