/* Counts to 20 in an elastic job of three, whose rank 0 is killed on the way and replaced. */
#define _POSIX_C_SOURCE 200809L  // NOLINT(bugprone-reserved-identifier)
#include <roundel/c_api.h>
#include <signal.h>
#include <stdio.h>

#define TRY(call)                            \
  do {                                       \
    const roundel_status status = (call);    \
    if (status != ROUNDEL_OK) return status; \
  } while (0)

static roundel_status reduce(int64_t* value, int op) {
  const roundel_tensor tensor = {value, ROUNDEL_INT64, ROUNDEL_CPU, 0, NULL, NULL};
  roundel_request request = ROUNDEL_REQUEST_INIT;
  request.collective = ROUNDEL_ALLREDUCE;
  request.op = op;
  request.tensor_count = 1;
  request.inputs = request.outputs = &tensor;
  return roundel_run(NULL, &request, NULL);
}

/* One generation's work. `count` changes only once a step is complete. */
static roundel_status work(int64_t* count, int* change) {
  int rank = 0, size = 0, generation = 0;
  int64_t newest = *count;
  TRY(roundel_rank(NULL, &rank));
  TRY(roundel_size(NULL, &size));
  TRY(roundel_generation(NULL, &generation));
  TRY(reduce(&newest, ROUNDEL_MAX));
  *count = newest;
  TRY(roundel_confirm_state(NULL, *count));
  printf("generation %d: rank %d of %d has %d\n", generation, rank, size, (int)*count);
  fflush(stdout);
  do {
    int64_t step = *count < 10 || size == 3;
    if (generation == 0 && rank == 0 && *count == 7) raise(SIGKILL);
    TRY(reduce(&step, ROUNDEL_MIN));
    *count += step;
    TRY(roundel_check_hosts(NULL, change));
  } while (*count < 20 && *change == ROUNDEL_HOSTS_SAME);
  return ROUNDEL_OK;
}

int main(void) {
  int64_t count = 0;
  for (;;) {
    int change = ROUNDEL_HOSTS_SAME;
    roundel_status status = roundel_init(NULL);
    if (status != ROUNDEL_OK) break;
    status = work(&count, &change);
    if (status == ROUNDEL_OK && change == ROUNDEL_HOSTS_SAME) {
      printf("counted to %d\n", (int)count);
      return 0;
    }
    if (status != ROUNDEL_OK && status != ROUNDEL_PEER_LOST) break;
    roundel_shutdown();
  }
  fprintf(stderr, "%s\n", roundel_last_error());
  return 1;
}
