"""Control: choose actions from the reconfigured critic, and close the loop with the estimator."""
