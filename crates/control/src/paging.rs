//! Lists. A page token is the name of the last item sent.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use futures::{Stream, stream};
use hibernal_api::ate::{ListOptions, ObjectRef};
use hibernal_api::names::Label;
use hibernal_store::{Record, Scope};
use tonic::Status;

use crate::Control;
use crate::errors::{OnRecord, Result};
use crate::journal::flatten;

const PAGE_SIZE: i32 = 1000;

impl Control {
    /// The records, and the token of the next page.
    pub(crate) async fn page<R: Record>(
        &self,
        scope: Scope<'_>,
        options: Option<ListOptions>,
    ) -> Result<(Vec<R>, String)> {
        let ListOptions { page_size, page_token } = options.unwrap_or_default();
        let fits =
            |after: &ObjectRef| !matches!(scope, Scope::Atespace(atespace) if atespace != after.atespace);
        let after = match page_token.as_str() {
            "" => ObjectRef::default(),
            token => read_token(token).filter(fits).ok_or_else(|| {
                Status::invalid_argument("options.page_token: is not from this list; start again without one")
            })?,
        };
        let page =
            self.store.list::<R>(scope, &after, page_size.unsigned_abs() as usize).await.or_internal()?;
        let last = page.records.last().filter(|_| page.has_more).map(Record::reference);
        let token = last.map(|last| BASE64.encode(format!("{}/{}", last.atespace, last.name)));
        Ok((page.records, token.unwrap_or_default()))
    }

    /// In an atespace, or in all if that is empty, a page at a time.
    pub(crate) fn every<R: Record>(self: Arc<Self>, atespace: String) -> impl Stream<Item = Result<R>> {
        let pages = stream::try_unfold(Some(String::new()), move |token| {
            let (control, atespace) = (self.clone(), atespace.clone());
            async move {
                let Some(page_token) = token else { return Ok(None) };
                let options = ListOptions { page_size: PAGE_SIZE, page_token };
                let (records, next) = control.page::<R>(within(&atespace), Some(options)).await?;
                Ok(Some((records, Some(next).filter(|next| !next.is_empty()))))
            }
        });
        flatten(pages)
    }
}

pub fn within(atespace: &str) -> Scope<'_> {
    if atespace.is_empty() { Scope::All } else { Scope::Atespace(atespace) }
}

fn read_token(token: &str) -> Option<ObjectRef> {
    let text = String::from_utf8(BASE64.decode(token).ok()?).ok()?;
    let (atespace, name) = text.split_once('/').filter(|(_, name)| name.parse::<Label>().is_ok())?;
    Some(ObjectRef { atespace: atespace.into(), name: name.into() })
}
