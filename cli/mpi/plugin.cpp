// MPI for the program, as a library that it loads only under a launcher. Linked in, MPI's libraries would add
// a tenth of a second to every start.
#include "legere/train/mpi.hpp"

extern "C" void legere_join_ranks(legere::Ranks* ranks) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  *ranks = legere::mpi_ranks();
}

extern "C" void legere_leave_ranks() { MPI_Finalize(); }
