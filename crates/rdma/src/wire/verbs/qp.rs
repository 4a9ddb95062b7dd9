//! A queue pair, and its way through the states.
#![allow(unsafe_code)]

use std::time::Duration;

use super::device::FULL_MEMBER;
use super::fabric::OpenPort;
use super::sys::{
    self, Owned, check, failed, ibv_access_flags, ibv_qp_attr_mask as Mask, ibv_qp_state as State,
};
use crate::types::{Error, Port, Result, random};
use crate::wire::Endpoint;

const MOST_INLINE: usize = 192;
const MOST_READS: i32 = 16;
const RETRIES: u8 = 7;

pub(super) struct QueuePair {
    pub(super) qp: Owned<sys::ibv_qp>,
    pub(super) endpoint: Endpoint,
    /// The index and the value of its partition key.
    pub(super) partition: (u16, u16),
    pub(super) most_inline: usize,
    most_reads_out: u8,
    port: Port,
}

impl QueuePair {
    /// Without a shared receive queue it receives nothing.
    ///
    /// # Safety
    /// The domain and the queues are alive, and of the port's device. They outlive the result.
    pub(super) unsafe fn new(
        port: &OpenPort,
        (pd, cq, srq): (*mut sys::ibv_pd, *mut sys::ibv_cq, *mut sys::ibv_srq),
        depth: usize,
        mut endpoint: Endpoint,
    ) -> Result<Self> {
        // No query tells the most that can go inline, and a pair that asks for more is refused.
        let create = |max_inline_data: usize| {
            let cap = sys::ibv_qp_cap {
                max_send_wr: depth as u32,
                max_send_sge: 1,
                max_inline_data: max_inline_data as u32,
                ..Default::default()
            };

            let mut attributes = sys::ibv_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                srq,
                cap,
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 1,
                ..Default::default()
            };
            // SAFETY: passed on from the caller.
            let qp =
                unsafe { Owned::new(sys::ibv_create_qp(pd, &mut attributes), sys::ibv_destroy_qp) };
            qp.map(|qp| (qp, max_inline_data))
        };
        let (qp, most_inline) = create(MOST_INLINE)
            .or_else(|_| create(64))
            .or_else(|_| create(0))
            .map_err(failed("make a queue pair"))?;
        let (limits, partition) = (&port.adapter.device.limits, port.partition()?);
        endpoint.partition_key = partition.1;
        // SAFETY: the pair is alive.
        endpoint.queue_pair = unsafe { (*qp.as_ptr()).qp_num };
        endpoint.first_sequence = u32::from_le_bytes(random()?) >> 8;
        endpoint.reads = limits.max_qp_rd_atom.min(MOST_READS) as u8;
        let pair = Self {
            qp,
            endpoint,
            most_inline,
            most_reads_out: limits.max_qp_init_rd_atom.min(MOST_READS) as u8,
            partition,
            port: port.settings.clone(),
        };
        // These only let the rights of each region count.
        let rights =
            ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let attributes = sys::ibv_qp_attr {
            qp_state: State::IBV_QPS_INIT,
            port_num: port.settings.number,
            pkey_index: partition.0,
            qp_access_flags: rights.0,
            ..Default::default()
        };
        pair.modify(
            attributes,
            Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
            "put a queue pair on its port",
        )?;
        Ok(pair)
    }

    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: Mask, action: &str) -> Result<()> {
        // SAFETY: the pair is alive, and the attributes are only read.
        check(
            unsafe {
                sys::ibv_modify_qp(
                    self.qp.as_ptr(),
                    &mut attributes,
                    (mask | Mask::IBV_QP_STATE).0 as i32,
                )
            },
            action,
        )
    }

    /// It blocks while the kernel resolves the address of the peer, for up to some seconds.
    pub(super) fn aim(&self, theirs: &Endpoint, timeout: Duration) -> Result<()> {
        let (port, keys) = (
            &self.port,
            [self.endpoint.partition_key, theirs.partition_key],
        );
        let (ours, mtu) = (&self.endpoint, self.endpoint.mtu.min(theirs.mtu));
        if !mtu.is_power_of_two() || mtu < 256 || theirs.reads == 0 {
            return Err(Error::refused(
                "the peer's MTU or read depth is out of range",
            ));
        } else if (ours.lid == 0) != (theirs.lid == 0) {
            return Err(Error::refused(
                "one port is InfiniBand and the other Ethernet; name matching ports",
            ));
        } else if keys[0] | FULL_MEMBER != keys[1] | FULL_MEMBER
            || (keys[0] | keys[1]) & FULL_MEMBER == 0
        {
            return Err(Error::refused(format!(
                "the ports have the partition keys {keys:04x?}; they need the same partition, and one must be a full member of it"
            )));
        }
        let grh = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: theirs.gid },
            sgid_index: ours.gid_index,
            hop_limit: 64,
            traffic_class: port.traffic_class,
            flow_label: 0,
        };
        let ready_to_receive = sys::ibv_qp_attr {
            qp_state: State::IBV_QPS_RTR,
            ah_attr: sys::ibv_ah_attr {
                grh,
                dlid: theirs.lid,
                sl: ours.service_level,
                is_global: (ours.is_global || theirs.is_global).into(),
                port_num: port.number,
                ..Default::default()
            },
            path_mtu: mtu.ilog2() - 7,
            dest_qp_num: theirs.queue_pair,
            rq_psn: theirs.first_sequence,
            max_dest_rd_atomic: ours.reads,
            // 0.64 ms. Credits keep it from being needed.
            min_rnr_timer: 12,
            ..Default::default()
        };
        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let [from, to] =
            [ours.gid, theirs.gid].map(|gid| std::net::Ipv6Addr::from(gid).to_canonical());
        self.modify(
            ready_to_receive,
            mask,
            &format!(
                "find a path from GID {} ({from}) to {to} with an MTU of {mtu}",
                ours.gid_index
            ),
        )
        // The kernel resolves the peer's address here, which fails when the peer cannot be reached.
        .map_err(Error::down)?;
        // Each try waits 4.096 µs times a power of two, and all of them fit in the timeout.
        let units = timeout.as_nanos() / 4096 / u128::from(RETRIES + 1);
        let ready_to_send = sys::ibv_qp_attr {
            qp_state: State::IBV_QPS_RTS,
            sq_psn: ours.first_sequence,
            max_rd_atomic: self.most_reads_out.min(theirs.reads),
            timeout: units.max(2).ilog2().min(20) as u8,
            retry_cnt: RETRIES,
            // 7 would mean for ever.
            rnr_retry: 6,
            ..Default::default()
        };
        let mask = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY;
        self.modify(
            ready_to_send,
            mask,
            "set a queue pair's timeouts and read depth",
        )
    }

    /// Has whatever is posted complete with an error.
    pub(super) fn stop(&self) -> Result<()> {
        let attributes = sys::ibv_qp_attr {
            qp_state: State::IBV_QPS_ERR,
            ..Default::default()
        };
        self.modify(attributes, Mask(0), "stop a queue pair")
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_qp {
        self.qp.as_ptr()
    }
}
