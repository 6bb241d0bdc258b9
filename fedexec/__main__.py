from fedexec.cli import main

main()
