// Rank 0 hands out ranges of numbers, and the others send back the primes in them.
//
//     cmake -B build && cmake --build build
//     allhands run -n 3 -- build/primes
#include <allhands.h>

#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace {

constexpr uint32_t limit = 100000, range = 5000;
enum Tag : uint64_t { work, stop, result };

void check(allhands_result_t outcome) {
    if (outcome != ALLHANDS_SUCCESS) throw std::runtime_error(allhands_last_error_message());
}

bool is_prime(uint32_t number) {
    for (uint32_t divisor = 2; divisor * divisor <= number; ++divisor)
        if (number % divisor == 0) return false;
    return number >= 2;
}

void manage(allhands_comm_t comm, int workers) {
    size_t found = 0;
    for (uint32_t next = 0; workers > 0;) {
        // Neither the sender nor the length is known until the message is here.
        allhands_status_t status;
        check(allhands_probe(ALLHANDS_ANY_SOURCE, result, comm, &status));
        std::vector<uint32_t> primes(status.count);
        check(allhands_recv(primes.data(), primes.size(), ALLHANDS_UINT32, status.source, result,
                            comm, nullptr));
        found += primes.size();

        Tag tag = next < limit ? work : stop;
        check(allhands_send(&next, 1, ALLHANDS_UINT32, status.source, tag, comm));
        if (tag == work) next += range;
        else --workers;
    }
    std::cout << found << " primes below " << limit << std::endl;
}

void serve(allhands_comm_t comm) {
    std::vector<uint32_t> primes;
    for (;;) {
        check(allhands_send(primes.data(), primes.size(), ALLHANDS_UINT32, 0, result, comm));
        uint32_t first;
        allhands_status_t status;
        check(allhands_recv(&first, 1, ALLHANDS_UINT32, 0, ALLHANDS_ANY_TAG, comm, &status));
        if (status.tag == stop) return;
        primes.clear();
        for (uint32_t number = first; number < first + range; ++number)
            if (is_prime(number)) primes.push_back(number);
    }
}

}  // namespace

int main() {
    allhands_comm_t comm = nullptr;
    try {
        int rank, size;
        check(allhands_comm_join(&comm));
        check(allhands_comm_rank(comm, &rank));
        check(allhands_comm_size(comm, &size));
        if (size < 2) throw std::runtime_error("this needs at least two ranks");
        rank == 0 ? manage(comm, size - 1) : serve(comm);
    } catch (const std::exception& error) {
        std::cerr << error.what() << std::endl;
        // The other ranks get this text as their error.
        allhands_comm_abort(comm, error.what());
        allhands_comm_close(comm);
        return 1;
    }
    return allhands_comm_close(comm) == ALLHANDS_SUCCESS ? 0 : 1;
}
