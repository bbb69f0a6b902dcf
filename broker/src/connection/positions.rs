//! Acknowledgements from other clusters, and from imports.

use geminga_wire::pulsar::commands::{ShareAcks, Success};

use super::Connection;
use crate::topic::positions::SharedAcks;
use crate::topic::{Access, Topic};

pub(super) fn take(connection: &mut Connection, command: ShareAcks) {
    let (services, request_id) = (connection.services.clone(), command.request_id);
    connection.answer(request_id, async move {
        let (name, mut acks) = (command.topic.parse()?, SharedAcks::new(command, &services.config.cluster_name));
        services.topics.change_durably(&name, Access::Join, move |topic: &mut Topic| acks.apply(topic)).await?;
        Ok(Success { request_id })
    });
}
