//! The calls on tags.

use anyhow::{Context, Result};
use hibernal_api::ate::{self, ObjectRef, Tag, TagScope};

use super::{all_pages, cannot, metadata, retry_aborted};
use crate::client::Connection;

impl Connection {
    pub async fn create_tag(
        &self,
        tag: &ObjectRef,
        actor: ObjectRef,
        scope: TagScope,
        live: bool,
    ) -> Result<Tag> {
        let new =
            Tag { metadata: metadata(tag), status: None, scope: scope.into(), source_actor: Some(actor) };
        let request = ate::CreateTagRequest { tag: Some(new), live, ..Default::default() };
        let reply = retry_aborted(async || Ok(self.control().create_tag(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("create tag", tag))?.into_inner())
    }

    pub async fn tag(&self, tag: &ObjectRef) -> Result<Tag> {
        let reply = self.control().get_tag(ate::GetTagRequest { tag: Some(tag.clone()) }).await;
        Ok(reply.with_context(|| cannot("get tag", tag))?.into_inner())
    }

    pub async fn tags(&self, atespace: &str) -> Result<Vec<Tag>> {
        all_pages("tags", async |options| {
            let request = ate::ListTagsRequest { atespace: atespace.into(), options };
            let page = self.control().list_tags(request).await?.into_inner();
            Ok((page.tags, page.next_page_token))
        })
        .await
    }

    pub async fn set_tag_scope(&self, tag: &ObjectRef, scope: TagScope) -> Result<Tag> {
        retry_aborted(async || {
            let changed = Tag { scope: scope.into(), status: None, ..self.tag(tag).await? };
            let reply = self.control().update_tag(ate::UpdateTagRequest { tag: Some(changed) }).await;
            Ok(reply.with_context(|| cannot("update tag", tag))?.into_inner())
        })
        .await
    }

    pub async fn delete_tag(&self, tag: &ObjectRef) -> Result<Tag> {
        let request = ate::DeleteTagRequest { tag: Some(tag.clone()), options: None };
        let reply = retry_aborted(async || Ok(self.control().delete_tag(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("delete tag", tag))?.into_inner())
    }
}
