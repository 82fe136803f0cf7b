"""`spcore check`: compares a split model with the stock one."""
