/* The functions of libibverbs that are inline, and so missing from ibverbs-sys. */

#include <infiniband/verbs.h>

int rmi_post_send(struct ibv_qp *qp, struct ibv_send_wr *first)
{
	struct ibv_send_wr *refused;
	return ibv_post_send(qp, first, &refused);
}

int rmi_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *first)
{
	struct ibv_recv_wr *refused;
	return ibv_post_srq_recv(srq, first, &refused);
}

int rmi_poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
	return ibv_poll_cq(cq, most, completions);
}

int rmi_req_notify_cq(struct ibv_cq *cq)
{
	return ibv_req_notify_cq(cq, 0);
}

struct ibv_td *rmi_alloc_td(struct ibv_context *context)
{
	struct ibv_td_init_attr attributes = {0};
	return ibv_alloc_td(context, &attributes);
}

int rmi_dealloc_td(struct ibv_td *td)
{
	return ibv_dealloc_td(td);
}

struct ibv_pd *rmi_alloc_parent_domain(struct ibv_pd *pd, struct ibv_td *td)
{
	struct ibv_parent_domain_init_attr attributes = {.pd = pd, .td = td};
	return ibv_alloc_parent_domain(pd->context, &attributes);
}

/* A completion queue that takes no lock. */
struct ibv_cq *rmi_create_unlocked_cq(struct ibv_pd *parent, int entries,
				      struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq_init_attr_ex attributes = {
		.cqe = entries,
		.channel = channel,
		.comp_vector = vector,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
		.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
		.parent_domain = parent,
	};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(parent->context, &attributes);
	return cq ? ibv_cq_ex_to_cq(cq) : NULL;
}

/* A window of type 1, which every queue pair of the protection domain can reach. */
struct ibv_mw *rmi_alloc_mw(struct ibv_pd *pd)
{
	return ibv_alloc_mw(pd, IBV_MW_TYPE_1);
}

int rmi_dealloc_mw(struct ibv_mw *mw)
{
	return ibv_dealloc_mw(mw);
}

int rmi_bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mr *mr, uint64_t address,
		uint64_t length, unsigned int rights)
{
	struct ibv_mw_bind bind = {
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = {.mr = mr, .addr = address, .length = length, .mw_access_flags = rights},
	};
	return ibv_bind_mw(qp, mw, &bind);
}
