//! The packets of MQTT 3.1 and 3.1.1 as those of MQTT 5, and back.

use rmqtt_codec::types::{Protocol, QoS};
use rmqtt_codec::v3::{self, SubscribeReturnCode};
use rmqtt_codec::v5::{self, ConnectAckReason, DisconnectReasonCode, Packet, SubscribeAckReason, SubscriptionOptions};

/// Each code of version 3, with the one of version 5 that means the same.
const CONNECT_CODES: [(v3::ConnectAckReason, ConnectAckReason); 6] = [
    (v3::ConnectAckReason::ConnectionAccepted, ConnectAckReason::Success),
    (v3::ConnectAckReason::UnacceptableProtocolVersion, ConnectAckReason::UnsupportedProtocolVersion),
    (v3::ConnectAckReason::IdentifierRejected, ConnectAckReason::ClientIdentifierNotValid),
    (v3::ConnectAckReason::ServiceUnavailable, ConnectAckReason::ServerUnavailable),
    (v3::ConnectAckReason::BadUserNameOrPassword, ConnectAckReason::BadUserNameOrPassword),
    (v3::ConnectAckReason::NotAuthorized, ConnectAckReason::NotAuthorized),
];

pub(super) fn upgrade(packet: v3::Packet) -> Packet {
    let ack = |packet_id| v5::PublishAck { packet_id, ..Default::default() };
    let second_ack = |packet_id| v5::PublishAck2 { packet_id, ..Default::default() };
    match packet {
        v3::Packet::Connect(connect) => upgrade_connect(*connect).into(),
        v3::Packet::ConnectAck(v3::ConnectAck { return_code, session_present }) => {
            let known = CONNECT_CODES.iter().find(|(old, _)| *old == return_code);
            let reason_code = known.map_or(ConnectAckReason::UnspecifiedError, |(_, new)| *new);
            v5::ConnectAck { session_present, reason_code, ..Default::default() }.into()
        }
        v3::Packet::Publish(publish) => Packet::Publish(publish),
        v3::Packet::PublishAck { packet_id } => Packet::PublishAck(ack(packet_id)),
        v3::Packet::PublishReceived { packet_id } => Packet::PublishReceived(ack(packet_id)),
        v3::Packet::PublishRelease { packet_id } => Packet::PublishRelease(second_ack(packet_id)),
        v3::Packet::PublishComplete { packet_id } => Packet::PublishComplete(second_ack(packet_id)),
        v3::Packet::Subscribe { packet_id, topic_filters } => {
            let with_options = |(filter, qos)| (filter, SubscriptionOptions { qos, ..Default::default() });
            let topic_filters = topic_filters.into_iter().map(with_options).collect();
            v5::Subscribe { packet_id, id: None, user_properties: Vec::new(), topic_filters }.into()
        }
        v3::Packet::SubscribeAck { packet_id, status } => {
            let reason = |code| match code {
                SubscribeReturnCode::Success(qos) => granted(qos),
                SubscribeReturnCode::Failure => SubscribeAckReason::UnspecifiedError,
            };
            let status = status.into_iter().map(reason).collect();
            v5::SubscribeAck { packet_id, properties: Vec::new(), reason_string: None, status }.into()
        }
        v3::Packet::Unsubscribe { packet_id, topic_filters } => {
            v5::Unsubscribe { packet_id, user_properties: Vec::new(), topic_filters }.into()
        }
        v3::Packet::UnsubscribeAck { packet_id } => {
            v5::UnsubscribeAck { packet_id, properties: Vec::new(), reason_string: None, status: Vec::new() }.into()
        }
        v3::Packet::PingRequest => Packet::PingRequest,
        v3::Packet::PingResponse => Packet::PingResponse,
        v3::Packet::Disconnect => v5::Disconnect::default().into(),
    }
}

fn upgrade_connect(connect: v3::Connect) -> v5::Connect {
    let v3::Connect { clean_session, keep_alive, last_will, client_id, username, password, .. } = connect;
    let last_will = last_will.map(|v3::LastWill { qos, retain, topic, message }| v5::LastWill {
        qos,
        retain,
        topic,
        message,
        will_delay_interval_sec: None,
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: Vec::new(),
        is_utf8_payload: None,
        response_topic: None,
    });
    v5::Connect {
        clean_start: clean_session,
        session_expiry_interval_secs: if clean_session { 0 } else { u32::MAX },
        keep_alive,
        last_will,
        client_id,
        username,
        password,
        ..Default::default()
    }
}

/// Version 3 cannot refuse a message, so a refusal comes out as a plain acknowledgement: the caller must know that.
pub(super) fn downgrade(packet: Packet) -> Option<v3::Packet> {
    Some(match packet {
        Packet::Connect(connect) => {
            let v5::Connect { clean_start: clean_session, keep_alive, client_id, username, password, .. } = *connect;
            let protocol = Protocol::default();
            v3::Connect { protocol, clean_session, keep_alive, client_id, username, password, ..Default::default() }
                .into()
        }
        Packet::ConnectAck(ack) => {
            let return_code = match CONNECT_CODES.iter().find(|(_, new)| *new == ack.reason_code) {
                Some((old, _)) => *old,
                None if ack.reason_code == ConnectAckReason::TopicNameInvalid => v3::ConnectAckReason::NotAuthorized,
                None if ack.reason_code == ConnectAckReason::MalformedPacket => return None,
                None => v3::ConnectAckReason::ServiceUnavailable,
            };
            v3::Packet::ConnectAck(v3::ConnectAck { return_code, session_present: ack.session_present })
        }
        Packet::Publish(publish) => v3::Packet::Publish(publish),
        Packet::PublishAck(ack) => v3::Packet::PublishAck { packet_id: ack.packet_id },
        Packet::PublishReceived(ack) => v3::Packet::PublishReceived { packet_id: ack.packet_id },
        Packet::PublishRelease(ack) => v3::Packet::PublishRelease { packet_id: ack.packet_id },
        Packet::PublishComplete(ack) => v3::Packet::PublishComplete { packet_id: ack.packet_id },
        Packet::Subscribe(v5::Subscribe { packet_id, topic_filters, .. }) => {
            let topic_filters = topic_filters.into_iter().map(|(filter, options)| (filter, options.qos)).collect();
            v3::Packet::Subscribe { packet_id, topic_filters }
        }
        Packet::SubscribeAck(v5::SubscribeAck { packet_id, status, .. }) => {
            let code = |reason| {
                QoS::try_from(u8::from(reason)).map_or(SubscribeReturnCode::Failure, SubscribeReturnCode::Success)
            };
            v3::Packet::SubscribeAck { packet_id, status: status.into_iter().map(code).collect() }
        }
        Packet::Unsubscribe(v5::Unsubscribe { packet_id, topic_filters, .. }) => {
            v3::Packet::Unsubscribe { packet_id, topic_filters }
        }
        Packet::UnsubscribeAck(ack) => v3::Packet::UnsubscribeAck { packet_id: ack.packet_id },
        Packet::PingRequest => v3::Packet::PingRequest,
        Packet::PingResponse => v3::Packet::PingResponse,
        Packet::Disconnect(it) if it.reason_code == DisconnectReasonCode::NormalDisconnection => v3::Packet::Disconnect,
        Packet::Disconnect(_) | Packet::Auth(_) => return None,
    })
}

pub(super) fn granted(qos: QoS) -> SubscribeAckReason {
    match qos {
        QoS::AtMostOnce => SubscribeAckReason::GrantedQos0,
        QoS::AtLeastOnce => SubscribeAckReason::GrantedQos1,
        QoS::ExactlyOnce => SubscribeAckReason::GrantedQos2,
    }
}
