"""Makes a step run again as it ran the first time, and checks that it did."""
