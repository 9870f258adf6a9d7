/* `reknit bench` for MPI, with the same sizes, repeats and output: mpi-bench COLLECTIVE,... FIRST LAST FACTOR
 * The collective `copy` is one rank's memcpy. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, ranks;

static float term(int from, size_t at) { return (float)((from + at) % 17); }

static void call(char kind, float *in, float *out, int count) {
    if (kind == 'r') MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (kind == 'g') MPI_Allgather(in, count / ranks, MPI_FLOAT, out, count / ranks, MPI_FLOAT, MPI_COMM_WORLD);
    int counts[ranks];
    for (int to = 0; to < ranks; to++) counts[to] = count / ranks;
    /* Open MPI has better algorithms for this than for the form with equal blocks. */
    if (kind == 's') MPI_Reduce_scatter(in, out, counts, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (kind == 'b') MPI_Bcast(rank ? out : in, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
    if (kind == 'c') memcpy(out, in, 4 * (size_t)count);
}

static long count_wrong(char kind, const float *out, size_t count) {
    size_t part = count / ranks;
    long wrong = 0;
    for (size_t at = 0; at < (kind == 's' ? part : count); at++) {
        float expected = kind == 'g' ? term(at / part, at % part) : kind == 'b' || kind == 'c' ? term(0, at) : 0;
        for (int from = 0; from < ranks && (kind == 'r' || kind == 's'); from++)
            expected += term(from, at + (kind == 's') * rank * part);
        wrong += out[at] != expected;
    }
    return kind == 'b' && rank == 0 ? 0 : wrong;
}

static void measure(const char *name, size_t size) {
    char kind = !strcmp(name, "all_reduce") ? 'r' : !strcmp(name, "all_gather") ? 'g' : *name == 'r' ? 's' : *name;
    /* Ordinary pages, as torch's tensors have. */
    float *in = malloc(size), *out = calloc(size, 1);
    for (size_t at = 0; at < size / 4; at++) in[at] = term(rank, at);
    size_t repeats = (256 << 20) / size;
    repeats = repeats < 20 ? 20 : repeats > 2000 ? 2000 : repeats;
    for (int warm = 0; warm < 5; warm++) call(kind, in, out, size / 4);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (size_t done = 0; done < repeats; done++) call(kind, in, out, size / 4);
    double worst[2] = {(MPI_Wtime() - start) / repeats};
    MPI_Barrier(MPI_COMM_WORLD);
    worst[1] = count_wrong(kind, out, size / 4);
    MPI_Allreduce(MPI_IN_PLACE, worst, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0)
        printf("{\"collective\": \"%s\", \"size\": %zu, \"time_us\": %f, \"wrong\": %.0f}\n", name, size, worst[0] * 1e6,
               worst[1]);
    free(in);
    free(out);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (char *name; (name = strsep(&arguments[1], ","));)
        for (size_t size = atol(arguments[2]); size <= (size_t)atol(arguments[3]); size *= atol(arguments[4]))
            measure(name, size);
    return MPI_Finalize();
}
