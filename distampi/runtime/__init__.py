"""Where the sums are computed: on threads of this process, or on Ray actors."""
