"""One module for each family of formats. `fedexec.data.load` chooses among them."""
