"""SB3 algorithms that improve a policy from the frozen, reconfigured critic β·J₀."""
