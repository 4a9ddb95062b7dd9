/*
 * The all-to-all round trip of `rmi bench rtt`, through DPDK's rte_ring, for scripts/compare.
 *
 *     peers-dpdk CPU CPU...
 *
 * Each core has one multi-producer, single-consumer ring. Rounds on the rings alternate with rounds
 * on the same floor that `rmi bench rtt` uses, and the output has that command's shape.
 */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <rte_ring.h>

enum { ROUNDS = 60, TRIPS = 2000, MOST_CORES = 128, SLOTS = 256 };
enum { NOTHING = -2, REPLY = -1 }; /* A request is the index of its sender. */

#define PADDED _Alignas(128)

static int cores, cpus[MOST_CORES];
static bool on_floor;
static pthread_barrier_t start;
static struct { PADDED atomic_int count; } unfinished;
static struct rte_ring *rings[MOST_CORES];
/* By receiver and sender: counts of requests and of replies. */
static struct { PADDED atomic_uint count[2]; } lines[MOST_CORES][MOST_CORES];

struct port {
	int me;
	unsigned sent[MOST_CORES][2], seen[MOST_CORES][2];
};

static inline void send_to(struct port *port, int to, long message, bool floor)
{
	int kind = message == REPLY;

	if (floor)
		atomic_store_explicit(&lines[to][port->me].count[kind], ++port->sent[to][kind],
				      memory_order_release);
	else if (rte_ring_mp_enqueue(rings[to], (void *)message) != 0)
		abort();
}

static inline long poll_once(struct port *port, bool floor)
{
	void *message;

	if (!floor)
		return rte_ring_sc_dequeue(rings[port->me], &message) == 0 ? (long)message : NOTHING;
	for (int from = 0; from < cores; from++)
		for (int kind = 0; kind < 2; kind++)
			if (atomic_load_explicit(&lines[port->me][from].count[kind],
						 memory_order_acquire) != port->seen[from][kind]) {
				port->seen[from][kind]++;
				return kind ? REPLY : from;
			}
	return NOTHING;
}

/* Takes a message, answers it if it is a request, and says whether it was a reply. */
static inline bool serve(struct port *port, bool floor)
{
	long message = poll_once(port, floor);

	if (message >= 0)
		send_to(port, message, REPLY, floor);
	return message == REPLY;
}

static long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

static long cost_of_the_clock(void)
{
	long least = 1000000, last = now_ns();

	for (int i = 0; i < 200; i++) {
		long now = now_ns();

		least = now - last < least ? now - last : least;
		last = now;
	}
	return least;
}

static double *round_trips;

static void *on_core(void *index)
{
	struct port port = { .me = (long)index };
	double *trips = round_trips + port.me * TRIPS;
	bool floor = on_floor;
	cpu_set_t cpu;

	CPU_ZERO(&cpu);
	CPU_SET(cpus[port.me], &cpu);
	if (sched_setaffinity(0, sizeof(cpu), &cpu) != 0) {
		perror("could not pin a thread");
		exit(1);
	}
	long clock_ns = cost_of_the_clock();

	memset(trips, 1, TRIPS * sizeof(*trips));
	pthread_barrier_wait(&start);
	long sent_at = now_ns();

	for (int trip = 0, peer = port.me; trip < TRIPS; trip++) {
		do
			peer = peer + 1 < cores ? peer + 1 : 0;
		while (peer == port.me);
		send_to(&port, peer, port.me, floor);
		while (!serve(&port, floor))
			;
		long now = now_ns();

		trips[trip] = now - sent_at - clock_ns;
		sent_at = now;
	}
	unfinished.count--;
	while (unfinished.count > 0)
		serve(&port, floor);
	return NULL;
}

static int ascending(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

static double quantile(double *values, size_t count, double share)
{
	qsort(values, count, sizeof(*values), ascending);
	return values[(size_t)(count * share)];
}

/* Stores the trips of one round in `trips`, and returns their median. */
static double run_round(bool floor, double *trips)
{
	pthread_t threads[MOST_CORES];
	ssize_t bytes = rte_ring_get_memsize(SLOTS);

	on_floor = floor;
	round_trips = trips;
	unfinished.count = cores;
	memset(lines, 0, sizeof(lines));
	for (int i = 0; i < cores; i++) {
		rings[i] = aligned_alloc(128, RTE_ALIGN(bytes, 128));
		if (!rings[i] || rte_ring_init(rings[i], "inbound", SLOTS, RING_F_SC_DEQ) != 0)
			abort();
	}
	for (long i = 0; i < cores; i++)
		if (pthread_create(&threads[i], NULL, on_core, (void *)i) != 0)
			abort();
	for (int i = 0; i < cores; i++)
		pthread_join(threads[i], NULL);
	for (int i = 0; i < cores; i++)
		free(rings[i]);
	return quantile(trips, cores * TRIPS, 0.5);
}

int main(int argc, char **argv)
{
	cores = argc - 1;
	if (cores < 2 || cores > MOST_CORES) {
		fprintf(stderr, "usage: peers-dpdk CPU CPU...\n");
		return 2;
	}
	for (int i = 0; i < cores; i++)
		cpus[i] = atoi(argv[i + 1]);
	pthread_barrier_init(&start, NULL, cores);

	size_t each = cores * TRIPS, all = ROUNDS * each;
	double ratios[ROUNDS], *trips = calloc(all, sizeof(*trips));

	if (!trips)
		abort();
	for (int round = 0; round < ROUNDS; round++) {
		double floor = run_round(true, trips + round * each);

		ratios[round] = run_round(false, trips + round * each) / floor;
	}
	printf("{\"rows\": [{\"queue\": \"rte_ring\", \"p50_ns\": %.0f, ", quantile(trips, all, 0.5));
	printf("\"p99_ns\": %.0f, ", quantile(trips, all, 0.99));
	printf("\"vs_floor\": %f}]}\n", quantile(ratios, ROUNDS, 0.5));
	return 0;
}
