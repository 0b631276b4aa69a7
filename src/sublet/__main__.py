from sublet.cli.main import main

main()
