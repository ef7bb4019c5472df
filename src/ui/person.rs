//! Who is asking.

use serde::{Deserialize, Serialize};

/// A user as Kubernetes' RBAC knows them.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Person {
    pub name: String,
    pub groups: Vec<String>,
}
