"""Three ways to hold the loss's Hessian, each of which solves the Newton system."""
