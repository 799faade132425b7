"""Find GPUs and RAM, choose a precision, and join the processes of a distributed job."""
