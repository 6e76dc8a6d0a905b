"""What `metric=` may be, and the value of a metric on a set of predictions."""
