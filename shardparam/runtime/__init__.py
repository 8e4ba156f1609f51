"""Where ranks come from: launchers, MPI and the simulator, and the life of a process in a job."""
