"""Results as samples, and the tests on them."""
