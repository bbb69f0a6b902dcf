use geminga_wire::admin::{Erase, ErasePreview, ErasureId, ErasurePage, ErasureReceipt, Scope};
use geminga_wire::http::Method;
use serde_json::json;

use super::{Admin, GEMINGA, scope_path};
use crate::{Error, ErrorKind, Result};

/// From [`Admin::erasures`]. Each call takes an admin of the tenant.
///
/// ```no_run
/// # async fn example(admin: geminga_client::Admin) -> geminga_client::Result<()> {
/// use geminga_client::admin::{Erase, Scope};
///
/// let receipt = admin.erasures().erase(Scope::Namespace("acme/shop"), &Erase::keys(["customer-42"])).await?;
/// println!("{}", admin.erasures().get(receipt.id).await?.state);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Erasures<'a>(pub(super) &'a Admin);

fn path(scope: Scope<'_>) -> Result<String> {
    match scope {
        Scope::Cluster => Err(Error::new(ErrorKind::Invalid, "an erasure is for a namespace or a topic")),
        _ => Ok(format!("{GEMINGA}/{}/erase", scope_path(scope)?)),
    }
}

impl Erasures<'_> {
    /// Erases stored messages from every copy, for good. It returns once they are hidden, or after 10 seconds.
    pub async fn erase(self, scope: Scope<'_>, erase: &Erase) -> Result<ErasureReceipt> {
        self.0.call(Method::POST, &path(scope)?, json!(erase)).await
    }

    /// The next page of what that would erase. It changes nothing.
    pub async fn preview(self, scope: Scope<'_>, erase: &Erase) -> Result<ErasePreview> {
        self.0.call(Method::POST, &format!("{}?dry_run=true", path(scope)?), json!(erase)).await
    }

    /// An erasure's receipt, as it stands now.
    pub async fn get(self, id: ErasureId) -> Result<ErasureReceipt> {
        self.0.get(&format!("{GEMINGA}/erasures/{id}")).await
    }

    /// The newest receipts, or those after [`ErasurePage::next`].
    pub async fn list(self, after: Option<ErasureId>) -> Result<ErasurePage> {
        self.0.get(&format!("{GEMINGA}/erasures{}", after.map(|id| format!("?after={id}")).unwrap_or_default())).await
    }

    /// The key for [`ErasureReceipt::is_signed_by`]. A cluster has one from its first erasure on.
    pub async fn public_key(self) -> Result<String> {
        self.0.get(&format!("{GEMINGA}/erasure-key")).await
    }
}
