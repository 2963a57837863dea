from commlens.commands.app import main

main()
