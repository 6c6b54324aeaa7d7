//! Verbs on a cluster's members: letting one join, listing them, and expelling one.

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use hibernal_api::hibernal::{CreateJoinTokenRequest, DeleteMemberRequest, ListMembersRequest, MemberRole};
use hibernal_api::names::Label;

use super::output::note;
use super::{Connection, Output, access, calls, tables};

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Node,
    Gateway,
}

#[derive(Args)]
pub struct TokenArgs {
    /// What may join with it
    #[arg(long, value_enum)]
    role: Role,
    /// How long it may wait to be used [default: 1h]
    #[arg(long, alias = "for", value_name = "DURATION", value_parser = access::lifetime)]
    lifetime: Option<prost_types::Duration>,
    /// The only name that it admits; it then takes the place of a member of that name
    #[arg(long)]
    name: Option<Label>,
}

#[derive(Args)]
pub struct DeleteArgs {
    /// As `get members` lists it
    name: Label,
    /// A node and a gateway may share a name
    #[arg(long, value_enum)]
    role: Role,
}

impl From<Role> for i32 {
    fn from(role: Role) -> Self {
        match role {
            Role::Node => MemberRole::Node.into(),
            Role::Gateway => MemberRole::Gateway.into(),
        }
    }
}

pub async fn create_token(api: &Connection, args: TokenArgs, output: Output) -> Result<()> {
    let name = args.name.as_ref().map(Label::to_string).unwrap_or_default();
    let request = CreateJoinTokenRequest { role: args.role.into(), lifetime: args.lifetime, name };
    let reply = api.hibernal().create_join_token(request).await;
    let made = reply.context("cannot create a join token")?.into_inner();
    output.print(&made, || format!("{}\n", made.token))?;
    note(format_args!("It admits one member. Expires: {}.", tables::until(made.expire_time)));
    Ok(())
}

pub async fn list(api: &Connection, output: Output) -> Result<()> {
    let members = calls::all_pages("members", async |options| {
        let page = api.hibernal().list_members(ListMembersRequest { options }).await?.into_inner();
        Ok((page.members, page.next_page_token))
    });
    output.list(members.await?)
}

pub async fn delete(api: &Connection, DeleteArgs { name, role }: DeleteArgs, output: Output) -> Result<()> {
    let request = DeleteMemberRequest { role: role.into(), name: name.to_string() };
    let reply = api.hibernal().delete_member(request).await;
    output.deleted(reply.with_context(|| format!("cannot delete member {name}"))?.into_inner())
}
