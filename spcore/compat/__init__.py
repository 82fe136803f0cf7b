"""The private names of other libraries that the core uses, and where their versions differ. One module a library."""
